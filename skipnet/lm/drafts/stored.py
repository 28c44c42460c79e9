"""A pretrained model's draft head, as a run of its own."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from runkit.settings import as_plain, checked
from runkit.storage.rundir import RunDirectory
from skipnet.hub import model_record
from skipnet.lm.decoding.prompts import Text
from skipnet.lm.drafts.training import DraftResult, train_head
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.model_cache import DRAFT_SYSTEM, drafts_folder
from skipnet.lm.settings import DraftSettings
from skipnet.transformer.loading.checkpoint import checked_folder


class DraftRunResult(DraftResult):
    run: str
    seconds: float


def train_draft_head(
    model: str,
    prompts: Sequence[Text],
    out: str | Path | None = None,
    settings: DraftSettings = DraftSettings(),
    *,
    raw: bool = False,
) -> DraftRunResult:
    """Train a draft head for a pretrained model, on its own answers to the prompts.

    Args:
        model: A Hugging Face name or a local folder.
        prompts: Strings or lists of messages, like those that the model will be given.
        out: The run directory. By default it is in the cache, where `LanguageModel.load` finds it.
        settings: How much to write, and how long to train.
        raw: Omit the chat template.

    Returns:
        The run's path, and the tokens that a pass yields on held-out prompts.

    Raises:
        UserError: If a prompt or a setting is wrong, or `out` holds a different run.
    """
    settings, writer = checked(settings), LanguageModel.load(model, "int8")
    encoded, _ = writer.checked(prompts, raw, {"max_new_tokens": settings.max_new_tokens})
    description = model_record(model) | {
        "prompts": _digest(encoded),
        "settings": as_plain(settings),
    }
    path = Path(out or drafts_folder(checked_folder(model)) / _digest(description))
    with RunDirectory.claim(path, DRAFT_SYSTEM, description) as run:
        result = run.once(lambda: train_head(writer, encoded, settings, run))
        run.drop_training_state(keep_best=True)
        return cast(DraftRunResult, {"run": str(run.path), **result})


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
