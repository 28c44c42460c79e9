"""How weights and the cache are split over a device mesh: by heads and by MLP channels."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

MODEL_AXIS = "model"
type AnyMesh = Mesh | AbstractMesh

# The axis to split, of an (outputs, inputs) weight. Each half of a block then needs one sum.
_SPLIT_AXIS = {"qkv": 0, "out": 1, "up": 0, "down": 1, "embedding": 0, "head": 0}


def model_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """This host's devices. Every host holds a whole model."""
    grid = np.array(devices or jax.local_devices())
    return Mesh(grid, (MODEL_AXIS,), axis_types=(AxisType.Auto,))


def abstract_model_mesh(devices: int) -> AbstractMesh:
    """For lowering a program with no such devices at hand."""
    return AbstractMesh((devices,), (MODEL_AXIS,), axis_types=(AxisType.Auto,))


def weight_sharding(mesh: AnyMesh, role: str, shape: tuple[int, ...]) -> NamedSharding:
    """Of the module called `role`. Vectors are small, so every device has them whole."""
    if role not in _SPLIT_AXIS or len(shape) < 2:
        return NamedSharding(mesh, PartitionSpec())
    # Counted from the end, since training stacks the layers along a first axis.
    outputs = len(shape) - 2
    return _split(mesh, shape, outputs + _SPLIT_AXIS[role], outputs + 1 - _SPLIT_AXIS[role])


def module_shardings(mesh: AnyMesh, modules: Any) -> Any:
    """For every array in a tree of modules, by the module that holds its weight."""

    def of(path: tuple, leaf: Any) -> NamedSharding:
        names = [jax.tree_util.keystr((key,), simple=True) for key in path]
        is_weight = bool({"weight", "codes", "scales"} & set(names))
        role = next((name for name in names if is_weight and name in _SPLIT_AXIS), "")
        return weight_sharding(mesh, role, leaf.shape)

    return jax.tree.map_with_path(of, modules)


def cache_sharding(mesh: AnyMesh, shape: tuple[int, ...]) -> NamedSharding:
    """Of (rows, key heads, slots, channels): by heads, or by slots where heads are too few."""
    return _split(mesh, shape, 1, 2)


def _split(mesh: AnyMesh, shape: tuple[int, ...], *axes: int) -> NamedSharding:
    """Along the first of `axes` that the devices divide."""
    for axis in axes:
        if mesh.size > 1 and shape[axis] % mesh.size == 0:
            return NamedSharding(mesh, PartitionSpec(*[None] * axis, MODEL_AXIS))
    return NamedSharding(mesh, PartitionSpec())
