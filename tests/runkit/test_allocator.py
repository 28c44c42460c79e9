import platform

import pytest

from tests.helpers import command

PAGES_OF_SCRATCH = (64 << 20) // 4096


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_steps_reuse_their_scratch_memory(tmp_path):
    done = command("tests.runkit.large_steps", tmp_path / "run", JAX_PLATFORMS="cpu")
    assert int(done.stdout) < 2 * PAGES_OF_SCRATCH
