"""Every choice that differs between XLA's CPU back end and an accelerator.

A CPU is fastest on pieces that fit its caches, and on the few kernels that XLA has tuned for it.
An accelerator is fastest on plain operations over whole batches.
"""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax

from runkit.errors import UserError


@dataclass(frozen=True, eq=False)
class Backend:
    """Sizes are for one device."""

    graphs_at_once: bool
    """Whether a step's layout graphs are vectorised. On CPU, a batched scatter is slow."""
    widest_kernel_as_matmul: int
    """Float convolutions up to this size are done by im2col."""
    sums_convolutions_in_float32: bool
    """An accelerator's bfloat16 kernels do so inside, and have no gradient with a wider result."""
    native_int8_convolution: bool
    """GPUs refuse most of them, and every accelerator has an int8 matmul."""
    grouped_convolution: bool
    """Otherwise it is a sum over shifted slices."""
    microbatch_images: int
    augmenting_threads: int
    """On CPU, more would take cores from the training step."""
    microbatch_tokens: int
    """Of packed rows in training. A microbatch has at least one row."""
    prefill_tokens: int
    """The fewest that run at full speed, so that little is rounded up."""
    free_tokens: int
    """The most that a decoding pass can hold while it is still bound by reading the weights."""
    query_chunk: int | None
    """Chunks skip the scores that causality hides. None is `jax.nn.dot_product_attention`."""
    lora_precision: Literal["int8", "bfloat16"]
    """The default for the frozen weights' products under LoRA."""
    encoding_tokens: int
    encoder_training_tokens: int
    """Of essays in one pass. A training step accumulates as many passes as it needs."""
    times_in_a_loop: bool
    """Whether `autotune` repeats a call inside one program, since dispatch would hide its time."""
    decoding_options: Mapping[str, str]
    """For XLA's compiler."""


CPU = Backend(
    graphs_at_once=False,
    widest_kernel_as_matmul=3,
    sums_convolutions_in_float32=True,
    native_int8_convolution=True,
    grouped_convolution=False,
    microbatch_images=8,
    augmenting_threads=1,
    microbatch_tokens=1,
    prefill_tokens=128,
    free_tokens=8,
    query_chunk=128,
    lora_precision="int8",
    encoding_tokens=1024,
    encoder_training_tokens=512,
    times_in_a_loop=False,
    decoding_options={
        # This pass splits every short sum into two kernels, which costs a tenth of a step.
        "xla_disable_hlo_passes": "tree_reduction_rewriter",
        # Otherwise a norm's sum moves to another library at 4,096 elements, and rounds otherwise.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    },
)
ACCELERATOR = Backend(
    graphs_at_once=True,
    widest_kernel_as_matmul=0,
    sums_convolutions_in_float32=False,
    native_int8_convolution=False,
    grouped_convolution=True,
    microbatch_images=128,
    augmenting_threads=min(16, os.cpu_count() or 1),
    microbatch_tokens=2048,
    prefill_tokens=2048,
    free_tokens=128,
    query_chunk=None,
    lora_precision="bfloat16",
    encoding_tokens=16384,
    encoder_training_tokens=16384,
    times_in_a_loop=True,
    decoding_options={},
)
BY_NAME = {"cpu": CPU, "accelerator": ACCELERATOR}


def current() -> Backend:
    """The choices for JAX's devices, or those that RUNKIT_BACKEND names."""
    own = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    if (name := os.environ.get("RUNKIT_BACKEND", own)) not in BY_NAME:
        raise UserError(f"RUNKIT_BACKEND is {name}; give {' or '.join(BY_NAME)}, or unset it")
    return BY_NAME[name]


class DecodingJit:
    """`jax.jit` with `decoding_options`. Asking for the back end at import would start it."""

    def __init__(self, function: Callable, **settings: Any) -> None:
        functools.update_wrapper(self, function)
        jit = functools.partial(jax.jit, function, **settings)
        self._jit = functools.cache(lambda on: jit(compiler_options=dict(on.decoding_options)))

    def jitted(self) -> Any:
        """The plain jitted function, to trace or to export."""
        return self._jit(current())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.jitted()(*arguments, **keywords)
