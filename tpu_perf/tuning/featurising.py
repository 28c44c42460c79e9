"""A JAX function, an HLO module or a TPUGraphs .pb file, as TPUGraphs arrays."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runkit.errors import UserError
from runkit.storage.files import within_limit
from runkit.storage.outputs import output_path
from runkit.storage.paths import local_path
from tpu_perf.data.hlo.messages import Message
from tpu_perf.data.hlo.nodes import Arrays, nodes_of
from tpu_perf.data.hlo.runs import measured_arrays, tuned_modules
from tpu_perf.data.reading import npz
from tpu_perf.data.reading.archive import open_archive
from tpu_perf.tuning.measuring.candidates import random_choices
from tpu_perf.tuning.measuring.grid import Tiles
from tpu_perf.tuning.measuring.spaces import (
    configurable_rows,
    layout_arrays,
    options_of,
    space_of,
)
from tpu_perf.tuning.results import FeaturizeResult

CONFIGS = 1000
ZIP_COMMENT = b"tpu_perf.featurize"


def featurize(
    program: Callable | Any,
    *arguments: Any,
    tiles: Tiles | None = None,
    default: Mapping | None = None,
) -> Arrays:
    """Turn a program into the arrays of a TPUGraphs file.

    Args:
        program: A JAX function, an HLO module, or a module's serialised bytes.
        *arguments: Examples of the function's arguments.
        tiles: Block sizes by keyword, as for `autotune`. Without them, layouts are listed.
        default: The default block sizes.

    Returns:
        Arrays for `write_npz`, with up to 1,000 candidates, the default first, and no runtimes.

    Raises:
        UserError: If the bytes are not one module, or there is nothing to choose.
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


def featurize_file(file: str | Path, out: str | Path) -> FeaturizeResult:
    """Convert a TPUGraphs .pb file or a serialised HLO module to .npz.

    Args:
        file: The file to read.
        out: The file to write. Several kernels become a folder: `out` without its suffix.

    Returns:
        In `files`, the numbers of `nodes` and `configs` for each path that was written.

    Raises:
        UserError: If `file` is of neither kind, or writing would destroy other data.
    """
    file, out = local_path(file), Path(out)
    found = _arrays_in(within_limit(file).read_bytes(), file)
    paths = [out.with_suffix("") / f"{name}.npz" for name in found]
    if len(found) == 1:
        paths = [out if out.suffix.lower() == ".npz" else out / paths[0].name]
    kind = "an earlier result of featurize"
    paths = [
        output_path(path, kind, partial(_is_replaceable, x), inputs=[file])
        for path, x in zip(paths, found.values(), strict=True)
    ]
    files = {}
    for path, arrays in zip(paths, found.values(), strict=True):
        npz.write_npz(path, arrays, comment=ZIP_COMMENT)
        nodes, configs = len(arrays["node_feat"]), len(arrays["config_runtime"])
        files[str(path)] = {"nodes": nodes, "configs": configs}
    return {"files": files}


def _is_replaceable(arrays: Arrays, path: Path) -> bool:
    """Measurements may be replaced only by themselves, and a test file's configs likewise."""
    try:
        with open_archive(path) as archive:
            runtimes = archive.integers("config_runtime", (npz.CONFIGS,))
            nodes = archive.integers("node_opcode", (npz.NODES,))
            is_ours = archive.comment == ZIP_COMMENT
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
