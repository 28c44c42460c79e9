import pytest

from skipnet.lm.training.stages import stages_of
from tests.skipnet.lm.training.toy import TOY, train_toy


@pytest.fixture(scope="session")
def toy_run(tiny_folder, toy_data, tmp_path_factory):
    return train_toy(
        TOY, tiny_folder, toy_data, tmp_path_factory.mktemp("run"), stages=list(stages_of(TOY))
    )
