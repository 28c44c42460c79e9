"""TPUGraphs' own .pb files: a module, with the configs that were tried on it."""

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from tpu_perf.data import schema
from tpu_perf.data.hlo.messages import Message, parse
from tpu_perf.data.hlo.nodes import Arrays, nodes_of, padded_to, summarised


def tuned_modules(data: bytes) -> list[Message]:
    """Those in a file of any of the three kinds, none of which says what it is."""
    for kind in ("Kernels", "Tuned", "Module"):
        try:
            message = parse(kind, data)
        except DecodeError:
            continue
        found = list(message.kernels) if kind == "Kernels" else [message]
        if kind == "Module":
            found = [parse("Tuned", b"")]
            found[0].module.CopyFrom(message)
        if found and all(_has_instructions(tuned.module) for tuned in found):
            return found
    return []


def measured_arrays(tuned: Message) -> Arrays | None:
    """None if no config was measured."""
    runs = [run for run in tuned.runs if not run.failed and run.HasField("profile")]
    if not runs:
        return None
    runtimes = np.array([run.profile.nanoseconds for run in runs], np.int64)
    arrays = nodes_of(tuned.module).arrays | {"config_runtime": runtimes}
    if runs[0].HasField("module"):
        layouts = [[_layout_row(node) for node in run.module.layouts.nodes] for run in runs]
        return arrays | {
            "node_config_ids": np.array(tuned.configurable, np.int64),
            "node_config_feat": np.array(layouts, np.float32),
        }
    del arrays["node_splits"]
    default = next((run for run in runs if run.is_default), runs[0])
    tiles = (run.op.tile for run in runs)
    return arrays | {
        "config_feat": np.array([tile_row(t.kernel, t.output, t.input) for t in tiles], np.float32),
        "config_runtime_normalizers": np.full_like(runtimes, default.profile.nanoseconds),
    }


def tile_row(*lists: Sequence[int]) -> list[int]:
    """From the kernel's, the output's and the input's bounds. Here an empty list's product is 0."""
    return [value for bounds in lists for value in summarised(bounds or [0])]


def _layout_row(node: Message) -> list[int]:
    axes = [
        axis for tensor in node.tensors for axis in padded_to(tensor.values, schema.MAX_RANK, -1)
    ]
    return padded_to(axes, schema.LAYOUT_SLOTS, -1)


def _has_instructions(module: Message) -> bool:
    return any(i.opcode for computation in module.computations for i in computation.instructions)
