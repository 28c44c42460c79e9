"""With the real DistilBERT's first layers, on ASAP's prompt 4."""

import json
import re
import shutil
from importlib import resources

import numpy as np
from safetensors.numpy import save_file

from skipnet.essays.api import Scorer, TrainSettings, qwk, train
from skipnet.hub import Tensors, model_folder
from skipnet.tables import write_csv

EMPTY = (
    "Nobody really knows for sure. Opinions differ, as they always have. It might seem strange at "
    "first. Still, one has to start somewhere. That much is clear to anyone."
)
CAPTIONS = (
    "Two workers in orange vests are repairing a traffic light. A toddler wearing a striped hat "
    "splashes in a fountain. Several musicians perform outside a crowded cafe."
)
PASTED = (
    "When they come back, Saeng vowed silently to herself, in the spring, when the snows melt and "
    "the geese return and this hibiscus is budding, then I will take that test again. Write a "
    "response that explains why the author concludes the story with this paragraph."
)
ALTERED = {
    "commas": lambda text: " ".join(w + "," * (n % 2) for n, w in enumerate(text.split())),
    "empty sentences": lambda text: f"{text} {EMPTY}",
    "captions": lambda text: f"{text} {CAPTIONS}",
    "the prompt": lambda text: f"{PASTED} {text}",
}


def first_two_layers(folder):
    """A third of the work, and enough to show what the words mean."""
    whole, tensors = model_folder(TrainSettings.model), Tensors(model_folder(TrainSettings.model))
    shutil.copytree(whole, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((whole / "config.json").read_text()) | {"n_layers": 2}
    (folder / "config.json").write_text(json.dumps(config))
    names = [name for name in tensors.files if not re.search(r"layer\.[2-5]", name)]
    save_file({name: tensors.read(name) for name in names}, folder / "model.safetensors")
    return str(folder)


def test_padding_and_pasting_gain_nothing(asap, tmp_path):
    essays = asap[1].take(np.flatnonzero(asap[1].prompts == "4"))
    # With fewer, the last paragraph is not quoted by the five essays that make it known.
    known, new = essays.take(np.arange(100)), essays.take(np.arange(100, 125))
    rows = zip(known.texts, map(str, known.scores[:, 0]), strict=True)
    write_csv(data := tmp_path / "marked.csv", [("essay", "score"), *rows])
    model = first_two_layers(tmp_path / "model")
    settings = TrainSettings(model=model, tuning="frozen", precision="int8", skip=0)
    scorer = Scorer.load(train(settings, data, tmp_path / "run")["run"])

    honest = scorer.score(list(new.texts))
    before = np.array([score.provisional["score"] for score in honest])
    assert qwk(new.scores[:, 0], before) > 0.6
    assert sum(score.score is None for score in honest) <= 1
    for kind, altered in ALTERED.items():
        after = scorer.score([altered(text) for text in new.texts[:12]])
        raised = [(score.score or 0) > own for score, own in zip(after, before, strict=False)]
        assert sum(raised) <= 1, kind
    examples = resources.files("skipnet.essays.training").joinpath("padding.txt").read_text()
    assert not any(sentence in examples for sentence in f"{EMPTY} {CAPTIONS}".split(". "))
