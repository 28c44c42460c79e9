import numpy as np
import pytest

from skipnet.essays.model.copying import CopiedText

SOURCE = (
    "The tide had turned by the time that the ferry cleared the harbour wall, and not one of the "
    "passengers looked back at the island where all of them were born."
)
OWN = "I think that they were sad. It says so at the end."


def removed(text, sources=(), writers=0):
    texts = np.array([f"Essay {n} says. {SOURCE * (n < writers)}" for n in range(10)], object)
    copied = CopiedText.fit(texts, np.arange(10.0), [np.arange(10)], sources)
    return copied.removed(np.array([text], object), np.zeros(1, int))[0][0].strip()


@pytest.mark.parametrize("pasted", [SOURCE, SOURCE.upper(), SOURCE.replace("not one", "none")])
def test_a_source_is_known_from_its_column_or_from_five_essays(pasted):
    text = f"{OWN} {pasted}"
    assert removed(text, [SOURCE]) == removed(text, writers=5) == OWN
    assert removed(text, writers=4) == text


def test_a_short_quotation_stays_and_instructions_and_doubled_marks_go():
    quoting = f'{OWN} "Not one of the passengers looked back at the island."'
    assert removed(quoting, [SOURCE]) == quoting
    assert removed(f"In your essay, explain why they left. {OWN}.. .") == OWN
