"""A JAX function, an HLO module or a TPUGraphs .pb file, as TPUGraphs arrays."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runkit.errors import UserError
from runkit.storage.files import local_path, within_limit
from runkit.storage.outputs import output_path
from runkit.storage.rundir import Record
from tpu_perf.data.hlo.messages import Message
from tpu_perf.data.hlo.nodes import Arrays, nodes_of
from tpu_perf.data.hlo.runs import measured_arrays, tuned_modules
from tpu_perf.data.reading import npz
from tpu_perf.data.reading.archive import open_archive
from tpu_perf.tuning.measuring.candidates import random_choices
from tpu_perf.tuning.measuring.spaces import (
    Tiles,
    configurable_rows,
    layout_arrays,
    options_of,
    space_of,
)

CONFIGS = 1000
MARK = b"tpu_perf.featurize"


def featurize(
    program: Callable | Any,
    *arguments: Any,
    tiles: Tiles | None = None,
    default: Mapping | None = None,
) -> Arrays:
    """Of a function with example arguments, or of an HLO module or its serialised bytes.

    It has up to 1,000 candidates with no runtimes, the default first.
    """
    if callable(program):
        space = space_of(program, arguments, tiles, default)
        arrays = space.arrays(choices := space.candidates(CONFIGS, np.random.default_rng(0)))
        return arrays | _unlabelled(len(choices), space.kind == "tile")
    data = program if isinstance(program, bytes) else program.as_serialized_hlo_module_proto()
    (arrays, *others) = _arrays_in(data, "the module").values()
    if others:
        raise UserError("the bytes hold several kernels; use featurize_file")
    return arrays


def featurize_file(file: str | Path, out: str | Path) -> Record:
    """A file of several kernels becomes a folder, which is `out` without its suffix."""
    file, out = Path(file), local_path(out)
    found = _arrays_in(within_limit(file).read_bytes(), file)
    paths = [out.with_suffix("") / f"{name}.npz" for name in found]
    if len(found) == 1:
        paths = [out if out.suffix.lower() == ".npz" else out / paths[0].name]
    for path, arrays in zip(paths, found.values(), strict=True):
        is_replaceable = partial(_loses_nothing_to, arrays)
        output_path(path, "an earlier result of featurize", is_replaceable, inputs=[file])
    files = {}
    for path, arrays in zip(paths, found.values(), strict=True):
        npz.write_npz(path, arrays, comment=MARK)
        files[str(path)] = {
            "nodes": len(arrays["node_feat"]),
            "configs": len(arrays["config_runtime"]),
        }
    return {"files": files}


def _loses_nothing_to(arrays: Arrays, path: Path) -> bool:
    """Measurements may be replaced only by themselves, and a test file's configs likewise."""
    try:
        with open_archive(path) as archive:
            runtimes = archive.integers("config_runtime", (npz.CONFIGS,))
            nodes = archive.integers("node_opcode", (npz.NODES,))
            is_ours = archive.comment == MARK
    except UserError:
        return False
    same = np.array_equal(nodes, arrays["node_opcode"])
    return (is_ours and not runtimes.any()) or (
        same and np.array_equal(runtimes, arrays["config_runtime"])
    )


def _arrays_in(data: bytes, source: object) -> dict[str, Arrays]:
    found: dict[str, Arrays] = {}
    for tuned in tuned_modules(data):
        name = re.sub(r"[^\w.-]|^\.", "_", tuned.module.name[:100]) or "module"
        name += f"_{len(found):x}" * (name in found)
        try:
            found[name] = measured_arrays(tuned) or _with_candidates(tuned.module, source)
        except (LookupError, ValueError, RecursionError) as error:
            raise UserError(f"{source}: {name} is damaged ({error!r}); export it again") from None
    if not found:
        raise UserError(f"{source}: not a TPUGraphs .pb file or a serialised HLO module")
    return found


def _with_candidates(module: Message, source: object) -> Arrays:
    nodes = nodes_of(module, inline=True)
    if not (rows := configurable_rows(nodes)):
        raise UserError(f"{source}: has no dot or convolution, so there is no layout to choose")
    options = options_of(nodes, rows)
    choices = random_choices(options.sizes, CONFIGS, np.random.default_rng(0))
    return nodes.arrays | layout_arrays(options, choices) | _unlabelled(len(choices), False)


def _unlabelled(count: int, tile: bool) -> Arrays:
    normalizers = {"config_runtime_normalizers": np.ones(count, np.int64)}
    return {"config_runtime": np.zeros(count, np.int64)} | (normalizers if tile else {})
