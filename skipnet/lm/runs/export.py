"""A run's model, or a pretrained one without some layers, as a folder that transformers loads."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from runkit.errors import UserError
from runkit.storage.files import new_folder
from runkit.storage.paths import local_path
from skipnet.hub import read_json, same_model
from skipnet.lm.language_model import end_tokens_of
from skipnet.lm.runs.trained import TrainedRun
from skipnet.lm.training.settings import StageName
from skipnet.lm.training.stages import stages_of
from skipnet.lm.training.tunable import tuned_linear
from skipnet.transformer.architecture import Architecture
from skipnet.transformer.loading.checkpoint import MakeLinear, checked_folder, family_of
from skipnet.transformer.loading.saving import save_pretrained
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.policies import (
    RUN,
    SKIP,
    NoSkipping,
    Policy,
    removed_layers,
    running_layers,
    threshold_table,
)
from skipnet.transformer.precision import linear_in
from skipnet.transformer.tuning import Tuned

_PREFIX_NOTE = (
    "A static cut runs the removed layers on a prompt's shared prefix (a start token, the chat "
    "template's opening and the task's instruction), and this model cannot. Its outputs differ for "
    "prompts that have one, so score it again."
)


class ExportResult(TypedDict):
    out: str
    stage: StageName | None
    """None for a pretrained model."""
    layers: int
    removed_layers: list[int]
    """As the base model counts them, from 0."""
    megabytes: float
    notes: list[str]
    """Each way in which the folder's outputs can differ from skipnet's."""


class _Model(NamedTuple):
    """What is to be written."""

    name: str
    folder: Path
    make_linear: MakeLinear
    policy: Policy
    stage: StageName | None = None
    shortlist: list[int] | None = None


def export(
    source: TrainedRun | str | Path,
    out: str | Path,
    *,
    stage: StageName | None = None,
    policy: Policy | None = None,
    whole_head: bool = False,
) -> ExportResult:
    """Write a float32 checkpoint, with what was trained merged in and the skipped layers removed.

    Args:
        source: A run, or a pretrained model's Hugging Face name or folder.
        out: A new or empty folder. It is filled whole or not at all.
        stage: Of a run. By default the one that it chose.
        policy: Must always skip the same layers. By default the stage's own, or no skipping.
        whole_head: Ignore a run's shortlist, which otherwise becomes `suppress_tokens`.

    Returns:
        What was written, and how its outputs can differ from skipnet's.

    Raises:
        UserError: If `out` holds anything, or transformers has no equivalent of the model: it has
            adapters, or its layers are not the same for every token.
    """
    path = local_path(out)
    with new_folder(path) as written:
        if isinstance(source, TrainedRun):
            run, model = source, _trained(source, stage, policy, whole_head)
        elif stage or whole_head:
            raise UserError("stage and whole_head need a run; give TrainedRun.open(RUN)")
        else:
            run, model = None, _pretrained(source, policy or NoSkipping())
        architecture = family_of(model.folder).architecture
        kept = running_layers(model.policy, architecture.layers)
        removed = [layer for layer in range(architecture.layers) if layer not in kept]
        generation = _generation_config(model, architecture.vocabulary)
        save_pretrained(model.folder, written, model.make_linear, kept, generation)
        result = ExportResult(
            out=str(path),
            stage=model.stage,
            layers=len(kept),
            removed_layers=removed,
            megabytes=sum(file.stat().st_size for file in written.iterdir()) / 1e6,
            notes=list(_notes(model, run, removed)),
        )
        card = "\n\n".join(_model_card(model, run, result))
        (written / "README.md").write_text(card + "\n", encoding="utf-8")
    return result


def _pretrained(name: str | Path, policy: Policy) -> _Model:
    folder = checked_folder(name)
    if obstacle := _obstacle({}, policy, family_of(folder).architecture):
        raise UserError(f"{name}: {obstacle}; give --policy static, calibrated or layers")
    return _Model(str(name), folder, partial(linear_in, "float32"), policy)


def _trained(
    run: TrainedRun, stage: StageName | None, policy: Policy | None, whole_head: bool
) -> _Model:
    stage, folder = stage or run.chosen["stage"], same_model(run.base, run.directory)
    architecture, tuned = family_of(folder).architecture, run.tuned(stage)
    policy = policy or run.policy(stage)
    if obstacle := _obstacle(tuned, policy, architecture):
        plain = [
            f"--stage {name}"
            for name in filter(run.finished, stages_of(run.settings))
            if not _obstacle(run.tuned(name), run.policy(name), architecture)
        ]
        fix = f"export {' or '.join(plain)}" if plain else "finish the run, and export --dense"
        raise UserError(f"{run.directory.path}: in stage {stage}, {obstacle}; {fix}")
    restricted = run.choice.shortlist and not whole_head
    shortlist = run.shortlist(stage, architecture.vocabulary) if restricted else None
    make_linear = partial(tuned_linear, tuned, run.settings.tuning, "float32")
    return _Model(run.base, folder, make_linear, policy, stage, shortlist)


def _obstacle(tuned: Tuned, policy: Policy, architecture: Architecture) -> str | None:
    """Why the model cannot be exported, if it cannot."""
    table = threshold_table(policy, architecture.window, architecture.layers)
    if not np.isin(table, (SKIP, RUN)).all():
        cause = "controllers choose the layers"
    elif (table != table[0]).any():
        cause = "the layers change from token to token"
    # An adapter adds nothing until this matrix has been trained.
    elif np.any(tuned.get("controller.up", 0)):
        cause = "an adapter runs beside each layer"
    else:
        return None
    return f"{cause}, and transformers has no equivalent"


def _generation_config(model: _Model, vocabulary: int) -> dict[str, Any]:
    """Greedy, as skipnet is. The base model's sampling and penalties would change the text."""
    base = read_json(model.folder / "config.json")
    base |= read_json(model.folder / "generation_config.json")
    config = {key: base.get(key) for key in ("bos_token_id", "pad_token_id")}
    config |= {"eos_token_id": list(end_tokens_of(model.folder)) or None, "do_sample": False}
    if model.shortlist:
        config["suppress_tokens"] = np.setdiff1d(np.arange(vocabulary), model.shortlist).tolist()
    return {key: value for key, value in config.items() if value is not None}


def _notes(model: _Model, run: TrainedRun | None, removed: list[int]) -> Iterator[str]:
    if set(removed) - set(removed_layers(model.policy)):
        yield _PREFIX_NOTE
    if run and (precision := run.choice.precision) != "float32":
        yield (
            f"The run was scored in {precision} and these weights are float32, so they score "
            "slightly differently."
        )
    if model.shortlist:
        yield (
            "The run's shortlist is `suppress_tokens` in generation_config.json. A program that "
            "ignores that setting can write other tokens."
        )


def _model_card(model: _Model, run: TrainedRun | None, result: ExportResult) -> Iterator[str]:
    """The paragraphs of README.md. It may be published, so it names no local path."""
    local = Path(model.name).expanduser().is_dir()
    yield f"# {model.folder.resolve().name if local else model.name}, exported by skipnet"
    removed = ", ".join(map(str, result["removed_layers"])) or "none"
    yield (
        f"Load this folder with transformers' `AutoModelForCausalLM` and `AutoTokenizer`. The "
        f"model has {result['layers']} layers. Layers of the base model that were removed, counted "
        f"from 0: {removed}."
    )
    yield from result["notes"]
    if run is None:
        return
    tokenizer = Tokenizer(model.folder)
    if run.settings.chat and tokenizer.has_chat_template:
        usage = "as one user message, through the chat template with `add_generation_prompt=True`"
    else:
        usage = "as plain text, with no chat template"
    yield f"It is stage `{model.stage}` of a run. Fill in a task's template, and give it {usage}."
    for task in run.tasks:
        yield f"## Task {task.name}"
        yield f"```python\ntemplate = {task.template!r}\n```"
        if task.labels:
            yield "The label is the one whose token has the highest logit after the prompt."
            rows = [
                f"| `{value}` | `{word}` | {tokenizer.encode(word)[0]} |"
                for value, word in task.labels.items()
            ]
            yield "\n".join(["| Label | Word | First token |", "|---|---|---|", *rows])
