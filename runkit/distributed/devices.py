"""The device mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from runkit.distributed import hosts

HOST_AXIS, DATA_AXIS, MODEL_AXIS = "hosts", "data", "model"


def data_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """This host's devices along one axis, over which batches are split."""
    return Mesh(np.array(devices or jax.local_devices()), (DATA_AXIS,))


def across_hosts(mesh: Mesh) -> Mesh:
    """A mesh like `mesh` for each host of the run, along a new first axis."""
    if hosts.count() == 1:
        return mesh
    rows = np.array([jax.local_devices(host) for host in range(hosts.count())])
    return Mesh(rows.reshape(-1, *mesh.devices.shape), (HOST_AXIS, *mesh.axis_names))


def joined(tree: Any, mesh: Mesh, spec: PartitionSpec | None = None) -> Any:
    """Each host's own arrays as parts of arrays on `mesh`: by default, split as they are now."""
    if not mesh.is_multi_process:
        return tree

    def spec_of(leaf: Any) -> PartitionSpec:
        return getattr(getattr(leaf, "sharding", None), "spec", PartitionSpec())

    specs = jax.tree.map(spec_of, tree) if spec is None else spec
    return multihost_utils.host_local_array_to_global_array(tree, mesh, specs)
