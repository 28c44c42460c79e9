"""Temperature and nucleus sampling."""

import zlib
from collections import Counter
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.settings import SEEDS

_ONE_AS_BITS = 0x3F800000


def streams_of(prompts: Sequence[Prompt]) -> list[int]:
    """Each prompt's stream of random draws. Other prompts do not move it, and a repeat differs."""
    repeats, streams = Counter[Prompt](), []
    for prompt in prompts:
        tokens = np.array([*prompt.prefix, *prompt.rest, repeats[prompt]], "<i4")
        streams.append(zlib.crc32(tokens.tobytes()) % SEEDS)
        repeats[prompt] += 1
    return streams


def sample(
    key: PRNGKeyArray, logits: Float[Array, " vocabulary"], temperature: float, top_p: float
) -> Int[Array, ""]:
    probabilities = jax.nn.softmax((logits - logits.max()) / temperature)
    floor = jax.lax.cond(top_p < 1, nucleus_floor, lambda *_: jnp.float32(0), probabilities, top_p)
    kept = jnp.where(probabilities >= floor, probabilities, 0)
    return jax.random.choice(key, len(logits), p=kept)


def nucleus_floor(probabilities: Float[Array, " vocabulary"], top_p: Array) -> Float[Array, ""]:
    """The probability of the least likely token in the smallest set that holds `top_p`.

    Positive floats are ordered as their bits are, so 30 sums find it exactly. Sorting the
    vocabulary would take as long as the rest of the step.
    """

    def as_float(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    def try_bit(index: Array, bits: Array) -> Array:
        raised = bits | jnp.int32(1) << (_ONE_AS_BITS.bit_length() - 1 - index)
        held = jnp.where(probabilities >= as_float(raised), probabilities, 0).sum()
        return jnp.where(held >= top_p, raised, bits)

    return as_float(jax.lax.fori_loop(0, _ONE_AS_BITS.bit_length(), try_bit, jnp.int32(0)))
