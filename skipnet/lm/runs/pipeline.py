"""A whole run: the stages in order, and then the choice of a setting."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import jax

import runkit.settings
from runkit.distributed.hosts import on_leader, together
from runkit.errors import UserError
from runkit.settings import as_plain, checked, defaults_of
from runkit.storage.files import remove
from runkit.storage.paths import local_path
from runkit.storage.rundir import RunDirectory
from skipnet.hub import model_digest, model_folder, model_record
from skipnet.lm.drafts.training import DraftResult, train_head
from skipnet.lm.language_model import end_tokens_of
from skipnet.lm.runs.choice import CANDIDATE_STAGES, fastest_within, measure_candidates
from skipnet.lm.runs.evaluation import EvalSet
from skipnet.lm.runs.stored import Summary, TrainResult
from skipnet.lm.runs.trained import SYSTEM, TrainedRun
from skipnet.lm.settings import SEEDS, DraftSettings
from skipnet.lm.training.corpus import Corpus, Encoder
from skipnet.lm.training.settings import ChoiceSettings, Recipe, StageName, TrainSettings
from skipnet.lm.training.stages import DEFAULT_STAGES, StageResult, lineage, needed_for, stages_of
from skipnet.lm.training.trainer import Trainer
from skipnet.lm.training.tunable import Tunable, load_tunable, training_mesh
from skipnet.transformer.loading.checkpoint import checked_folder, family_of
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.policies import layers_in

type Paths = str | Path | Sequence[str | Path]
DRAFT_PROMPTS = 20_000
DRAFT_SHARE_OF_BUDGET = 0.15
_NOT_MEASURED = {"tolerance": None, "draft": None}


def load_recipe(path: str | Path) -> dict[str, Any]:
    """The TOML recipe at `path`, as keyword arguments for `train`. A bad one is a `UserError`."""
    return runkit.settings.load_recipe(Recipe, path).arguments()


@together()
def train(
    settings: TrainSettings,
    data: Paths,
    out: str | Path,
    *,
    choice: ChoiceSettings = ChoiceSettings(),
    stages: Sequence[StageName] = (),
    instructions: str | Path | None = None,
) -> TrainResult:
    """Fine-tune a model, teach it to skip layers, and choose the fastest setting that is as good.

    Args:
        settings: The model, the tasks and the method.
        data: The training file or its folder; one path for all the tasks, or one for each.
        out: The run directory. An interrupted run there is resumed.
        choice: How to pick the setting. A new value needs no retraining.
        stages: Run these, and those that they need. By default `pruned`, and so `dense`.
        instructions: Instruction data for stage 1, which otherwise uses the task's.

    Returns:
        Each finished stage's result, the candidates' held-out measurements, and the chosen one.

    Raises:
        UserError: If a setting or a file is wrong, or `out` holds a different run.
    """
    settings, choice, path = checked(settings), checked(choice), local_path(out)
    if unknown := set(stages) - stages_of(settings).keys():
        raise UserError(f"unknown stage {min(unknown)}; use {', '.join(stages_of(settings))}")
    paths = [local_path(file) for file in ([data] if isinstance(data, str | Path) else data)]
    corpus = Corpus.read(settings, paths, local_path(instructions) if instructions else None)
    folder = checked_folder(settings.model)
    architecture, tokenizer = family_of(folder).architecture, Tokenizer(folder)
    layers_in(settings.skip, architecture.layers)
    if not (end_tokens := end_tokens_of(folder)):
        raise UserError(f"{folder}: config.json has no eos_token_id, so an answer could not end")
    encoder = Encoder(settings, tokenizer, end_tokens[0], architecture.window)

    @functools.cache
    def loaded() -> tuple[Trainer, Tunable]:
        training, mesh = encoder.packer(corpus.training), training_mesh(architecture, settings)
        held_out = encoder.packer(corpus.held_out, training)
        first = encoder.packer(corpus.instructions, training) if corpus.instructions else training
        trainer = Trainer(settings, mesh, training, held_out, first, corpus.classifying, wanted)
        return trainer, load_tunable(folder, settings, mesh)

    def train_stage(name: StageName) -> StageResult:
        trainer, model = loaded()
        model = model.holding(run.tuned(stages_of(settings)[name].parent))
        if name != "pruned":
            return trainer.run(name, model, run.stage(name), run.policy(name))
        # A time limit may have cut the dense model short, and the two must train alike.
        steps = None if settings.dense_length else (run.finished("dense") or {})["steps"]
        return trainer.prune(model, run.stage(name), run.tuned("dense"), steps)

    if set(stages) & set(CANDIDATE_STAGES):
        stages = [*stages, "dense"]
    wanted = needed_for(settings, stages or DEFAULT_STAGES)
    plain, defaults = as_plain(settings), {"settings": defaults_of(TrainSettings)}
    description = model_record(plain.pop("model")) | {
        "data_fingerprint": corpus.fingerprint,
        "tasks": [as_plain(task) for task, _ in corpus.training],
        "settings": plain,
    }
    with RunDirectory.claim(path, SYSTEM, description, defaults=defaults) as directory:
        run = TrainedRun(directory, settings.model)
        answers = {example.answer for _, examples in corpus.training for example in examples}
        run.save_shortlist(sorted({*end_tokens}.union(*map(tokenizer.encode, answers))))
        for name in wanted:
            run.stage(name).once(functools.partial(train_stage, name))
            run.stage(name).drop_training_state(keep_best=True)
        loaded.cache_clear()
        result = cast(TrainResult, {"run": str(path), **_choose(run, corpus, choice)})
        if choice.draft and "chosen" in result and not corpus.classifying:
            result["draft"] = _train_draft_head(run, corpus)
        return result


@on_leader
def _train_draft_head(run: TrainedRun, corpus: Corpus) -> DraftResult:
    """For the chosen stage. Another choice trains it again."""
    stage, minutes = run.chosen["stage"], run.settings.max_minutes
    if (stored := run.draft.summary()) and stored["stage"] != stage:
        remove(run.draft.path)

    def work() -> dict[str, Any]:
        model = run.model()
        tasks = [(task, some[:DRAFT_PROMPTS]) for task, some in corpus.training if not task.words]
        sets = [EvalSet.of(*task, model, run.settings.chat, voting=False) for task in tasks]
        settings = DraftSettings(
            max_new_tokens=min(eval_set.max_new_tokens for eval_set in sets),
            seed=run.settings.seed % (SEEDS // 2),
            max_minutes=minutes and minutes * DRAFT_SHARE_OF_BUDGET,
        )
        prompts = [prompt for eval_set in sets for prompt in eval_set.prompts]
        return {"stage": stage, **train_head(model, prompts, settings, run.draft)}

    result = run.draft.once(work)
    run.draft.drop_training_state(keep_best=True)
    return cast(DraftResult, result)


@on_leader
def _choose(run: TrainedRun, corpus: Corpus, choice: ChoiceSettings) -> Summary:
    stages = {name: result for name in stages_of(run.settings) if (result := run.finished(name))}
    summary = cast(Summary, {"stages": stages, "choice": as_plain(choice)})
    if "dense" not in stages:
        return summary
    summary["measured_with"] = {
        "model_digest": model_digest(model_folder(run.base)),
        "devices": [device.device_kind for device in jax.local_devices()],
    }

    def measured_for(summary: Summary) -> tuple:
        """All that the candidates' scores and times depend on, beyond the run's description."""
        finished = [name for name in CANDIDATE_STAGES if name in summary["stages"]]
        used = {n: summary["stages"].get(n) for f in finished for n in lineage(run.settings, f)}
        return used, summary["choice"] | _NOT_MEASURED, summary.get("measured_with")

    earlier = run.summary
    has_intervals = earlier and "intervals" in earlier["candidates"][0]
    if earlier and has_intervals and measured_for(earlier) == measured_for(summary):
        summary["candidates"] = earlier["candidates"]
    else:
        summary["candidates"] = measure_candidates(run, corpus.held_out, choice)
    summary["chosen"] = fastest_within(summary["candidates"], choice.tolerance)
    run.directory.finish(summary)
    return summary
