import pytest

from skipnet.lm.api import LanguageModel
from tests.skipnet.tiny import save_tiny, with_random_controllers


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny("llama deep", folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return LanguageModel.load(tiny_folder)


@pytest.fixture(scope="session")
def controlled(tiny):
    return with_random_controllers(tiny)
