import pytest

from skipnet.vision.api import load_model
from skipnet.vision.data.reading import read_dataset


@pytest.fixture(scope="session")
def resnet(resnet_folder):
    return load_model(resnet_folder)


@pytest.fixture(scope="session")
def colour_images(colours):
    return read_dataset(colours).train.sample(64, 0)


@pytest.fixture(scope="module", autouse=True)
def _speed_is_measured_briefly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("skipnet.vision.inference.evaluation.TIMED_SECONDS", 0.01)
        yield
