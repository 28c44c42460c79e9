"""The device mesh and the persistent compilation cache."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from runkit.files import cache_root

DATA_AXIS = "data"


def data_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """All devices along one axis, over which batches are split."""
    return Mesh(np.array(devices or jax.devices()), (DATA_AXIS,))


def keep_compiled_programs() -> None:
    """Cache every compiled program on disk, unless the user has set up JAX's cache already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
