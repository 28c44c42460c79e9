import sys

import jax
import pytest

from runkit.backend import DecodingJit
from skipnet.lm.api import LanguageModel
from tests.skipnet.tiny import with_random_controllers


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return LanguageModel.load(tiny_folder)


@pytest.fixture(scope="session")
def controlled(tiny):
    return with_random_controllers(tiny)


class LoweredFirst:
    """A jitted function whose first call also lowers it for TPU and CUDA."""

    def __init__(self, function):
        self.jitted, self.lowered = getattr(function, "jitted", lambda: function), False

    def __call__(self, *args, **kwargs):
        if not self.lowered:
            self.trace(*args, **kwargs).lower(lowering_platforms=("tpu", "cuda"))
            self.lowered = True
        return self.jitted()(*args, **kwargs)

    def trace(self, *args, **kwargs):
        return self.jitted().trace(*args, **kwargs)

    def lower(self, *args, **kwargs):
        return self.jitted().lower(*args, **kwargs)


@pytest.fixture(scope="session", autouse=True)
def every_program_lowers_for_accelerators():
    """Applies to each of skipnet's module-level jitted functions, whichever test calls it."""
    wrapped = {}
    for name, module in list(sys.modules.items()):
        for key, value in vars(module).items() if name.startswith("skipnet.") else ():
            if isinstance(value, jax.stages.Wrapped | DecodingJit):
                setattr(module, key, wrapped.setdefault(value, LoweredFirst(value)))
    assert wrapped
