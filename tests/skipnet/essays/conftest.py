import pytest

from skipnet.essays.api import Scorer, TrainSettings, train
from skipnet.essays.data.reading import read_essays
from skipnet.essays.settings import ScoredColumns


@pytest.fixture(scope="session")
def asap(asap_file):
    return read_essays(asap_file, ScoredColumns())


@pytest.fixture(scope="session")
def essay_settings(bert_folder):
    return TrainSettings(
        model=str(bert_folder),
        score_column=("score", "length"),
        group_column=("school",),
        tuning="lora",
        window=64,
        epochs=8,
        learning_rate=1e-2,
        tolerance=0.1,
    )


@pytest.fixture(scope="session")
def essay_run(essay_settings, essay_file, tmp_path_factory):
    return train(essay_settings, essay_file, tmp_path_factory.mktemp("essay_run"))


@pytest.fixture(scope="session")
def scorer(essay_run):
    return Scorer.load(essay_run["run"])
