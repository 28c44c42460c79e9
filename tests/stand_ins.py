"""Fixtures: tiny random models, and simulated data for them."""

import numpy as np
import pytest

from tests.skipnet.essays import small as essays
from tests.skipnet.tiny import save_tiny
from tests.skipnet.vision.small import save_colours, save_resnet


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny("llama deep", folder)
    return folder


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """Simulated reviews, whose label is whether they start with a vowel."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("toy") / "reviews.csv"
    words = ["".join(rng.choice(list("aeibcd"), 5)) for _ in range(400)]
    path.write_text(
        "text,label\n" + "".join(f"{w},{'yes' if w[0] in 'aei' else 'no'}\n" for w in words)
    )
    return path


@pytest.fixture(scope="session")
def resnet_folder(tmp_path_factory):
    save_resnet(folder := tmp_path_factory.mktemp("resnet"))
    return folder


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    save_colours(folder / "train", 40)
    save_colours(folder / "val", 8, seed=1)
    return folder


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    essays.save_tiny(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.fixture(scope="session")
def essay_file(tmp_path_factory):
    return essays.write_essays(tmp_path_factory.mktemp("essays") / "simulated.csv")
