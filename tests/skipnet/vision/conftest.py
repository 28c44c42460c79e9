import pytest

from skipnet.vision.api import load_model
from skipnet.vision.data.reading import read_dataset
from tests.skipnet.vision.small import save_colours, save_resnet


@pytest.fixture(scope="session")
def resnet_folder(tmp_path_factory):
    save_resnet(folder := tmp_path_factory.mktemp("resnet"))
    return folder


@pytest.fixture(scope="session")
def resnet(resnet_folder):
    return load_model(resnet_folder)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    save_colours(folder / "train", 40)
    save_colours(folder / "val", 8, seed=1)
    return folder


@pytest.fixture(scope="session")
def colour_images(colours):
    return read_dataset(colours).train.sample(64, 0)
