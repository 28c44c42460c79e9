import numpy as np
import pytest

from skipnet.essays.data.splits import listed_split
from skipnet.essays.model.lexical import LexicalFeatures, without_repeats
from skipnet.essays.model.validity import ValidityChecks
from skipnet.essays.settings import TrainSettings
from skipnet.hub import model_folder
from skipnet.transformer.loading.tokenizer import Tokenizer

TEXT = "Dogs bark, and cats do not; that is how I tell them apart. Birds don't bark either."


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"{TEXT} {TEXT.upper()}", TEXT),
        (f"{TEXT}{TEXT} So. {TEXT}", f"{TEXT}So."),
        ("I dont know. I dont know.", "I dont know."),
        (TEXT, TEXT),
        ("", ""),
    ],
)
def test_repeats_are_removed(text, kept):
    assert without_repeats(text)[0].strip() == kept


def test_on_asap_real_essays_pass_and_others_are_flagged(asap, asap_file):
    table, essays, _ = asap
    split = listed_split(table, None, asap_file.parent / "folds", 0)
    known, new = essays.take(split.train[::4]), essays.take(split.validation[::5])
    tokenizer, rng = Tokenizer(model_folder(TrainSettings.model)), np.random.default_rng(0)
    prompts = new.prompts.astype(int) - 1
    members = [np.flatnonzero(known.prompts == prompt) for prompt in "12345678"]
    validity = ValidityChecks.fit(
        LexicalFeatures.of(known.texts, tokenizer), members, tokenizer.vocabulary
    )

    def reasons(texts, prompts=prompts):
        return validity.reasons(LexicalFeatures.of(texts, tokenizer), prompts)

    salads = [" ".join(rng.permutation(text.split())) for text in new.texts]
    others = (prompts + rng.integers(1, 8, len(prompts))) % 8
    assert np.mean(reasons(new.texts) != "") < 0.03
    assert np.mean(reasons(salads) == "gibberish") > 0.95
    assert np.mean(reasons(new.texts + " " + np.array(salads, object))[prompts < 2] != "") > 0.95
    assert np.mean(reasons(new.texts, others) != "") > 0.95
    assert set(reasons(new.texts + " " + new.texts)) == {"repeated"}
    endless = " ".join(new.texts[prompts == 2][:20])
    found = reasons([" ?! ", "asdf qwerty zxcv hjkl", endless], np.full(3, 2))
    assert found.tolist() == ["empty", "gibberish", "too long"]
