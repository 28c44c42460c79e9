"""The (data, model) mesh, and how weights, batches and the KV cache are split over it."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from runkit.distributed.devices import DATA_AXIS, MODEL_AXIS
from runkit.errors import UserError

type AnyMesh = Mesh | AbstractMesh

MESH_AXIS_OF = {
    "batch": DATA_AXIS,
    "heads": MODEL_AXIS,
    "mlp": MODEL_AXIS,
    "vocabulary": MODEL_AXIS,
    "embed": MODEL_AXIS,
    "slots": MODEL_AXIS,
}
"""Of an array's logical axes, a mesh axis splits the first in this table that it divides."""
CACHE_AXES = "batch heads slots channels"
WEIGHTS_SHARE_OF_MEMORY = 0.5
"""The rest of a device's memory is left for the KV cache and the activations."""

# Of an (outputs, inputs) weight. Each half of a block then needs one sum over devices.
_WEIGHT_AXES = {"qkv": "heads embed", "out": "embed heads", "up": "mlp embed", "down": "embed mlp"}
_WEIGHT_AXES |= dict.fromkeys(["embedding", "head"], "vocabulary embed")


def model_mesh(weight_bytes: float, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """This host's devices, with as few along `model` as can hold the weights.

    RUNKIT_MODEL_PARALLEL gives that number instead. Every host holds a whole model.
    """
    grid = np.array(devices or jax.local_devices())
    sizes = [size for size in range(1, grid.size + 1) if grid.size % size == 0]
    # CPU devices report no limit. They share one memory, so splitting would save nothing.
    room = WEIGHTS_SHARE_OF_MEMORY * (grid[0].memory_stats() or {}).get("bytes_limit", np.inf)
    needed = next((size for size in sizes if weight_bytes / size <= room), grid.size)
    if (size := os.environ.get("RUNKIT_MODEL_PARALLEL", str(needed))) not in map(str, sizes):
        raise UserError(f"RUNKIT_MODEL_PARALLEL is {size}; give one of {sizes}, or unset it")
    return Mesh(grid.reshape(-1, int(size)), (DATA_AXIS, MODEL_AXIS))


def sharding_of(mesh: AnyMesh, shape: tuple[int, ...], axes: str) -> NamedSharding:
    """For an array whose last axes have these logical names. Training stacks layers before them."""
    index_of = {name: len(shape) - n for n, name in enumerate(reversed(axes.split()), 1)}
    split: dict[int, str] = {}
    for name, axis in MESH_AXIS_OF.items():
        size, free = mesh.shape.get(axis, 1), axis not in split.values()
        if name in index_of and free and size > 1 and shape[index_of[name]] % size == 0:
            split[index_of[name]] = axis
    return NamedSharding(mesh, PartitionSpec(*map(split.get, range(max(split, default=-1) + 1))))


def constrained(mesh: Mesh, x: jax.Array, axes: str) -> jax.Array:
    """`x`, split by its logical axes inside a compiled function."""
    return jax.lax.with_sharding_constraint(x, sharding_of(mesh, x.shape, axes))


def weight_sharding(mesh: AnyMesh, role: str, shape: tuple[int, ...]) -> NamedSharding:
    """Of the module called `role`. Vectors are small, so every device has them whole."""
    return sharding_of(mesh, shape, _WEIGHT_AXES.get(role, "") if len(shape) > 1 else "")


def module_shardings(mesh: AnyMesh, modules: Any) -> Any:
    """For every array in a tree of modules, by the module that holds its weight."""

    def of(path: tuple, leaf: Any) -> NamedSharding:
        names = [jax.tree_util.keystr((key,), simple=True) for key in path]
        is_weight = bool({"weight", "codes", "scales"} & set(names))
        role = next((name for name in names if is_weight and name in _WEIGHT_AXES), "")
        return weight_sharding(mesh, role, leaf.shape)

    return jax.tree.map_with_path(of, modules)
