"""The device mesh and the persistent compilation cache."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from runkit import hosts
from runkit.files import cache_root

HOST_AXIS, DATA_AXIS = "hosts", "data"


def data_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """This host's devices along one axis, over which batches are split."""
    return Mesh(np.array(devices or jax.local_devices()), (DATA_AXIS,))


def across_hosts(mesh: Mesh) -> Mesh:
    """A row of devices like `mesh` for each host of the run."""
    if hosts.count() == 1:
        return mesh
    rows = [jax.local_devices(host) for host in range(hosts.count())]
    return Mesh(np.array(rows), (HOST_AXIS, *mesh.axis_names))


def joined(tree: Any, mesh: Mesh, spec: PartitionSpec | None = None) -> Any:
    """Each host's own arrays as parts of arrays on `mesh`: by default, split as they are now."""
    if not mesh.is_multi_process:
        return tree

    def spec_of(leaf: Any) -> PartitionSpec:
        return getattr(getattr(leaf, "sharding", None), "spec", PartitionSpec())

    specs = jax.tree.map(spec_of, tree) if spec is None else spec
    return multihost_utils.host_local_array_to_global_array(tree, mesh, specs)


def keep_compiled_programs() -> None:
    """Cache every compiled program on disk, unless the user has set up JAX's cache already."""
    # Only the leader would have one, and on CPUs a program that it loaded can deadlock with the
    # same program as the other hosts compiled it.
    if jax.distributed.is_initialized():
        return
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
