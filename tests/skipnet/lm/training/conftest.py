import numpy as np
import pytest

from tests.skipnet.lm.training.toy import TOY, train_toy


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
def toy_run(tiny_folder, toy_data, tmp_path_factory):
    return train_toy(TOY, tiny_folder, toy_data, tmp_path_factory.mktemp("run"))
