"""A whole run: from a model's name and a folder of images to an ONNX file."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

import runkit.settings
from runkit.cli.console import say
from runkit.distributed.hosts import on_leader, together
from runkit.errors import UserError
from runkit.settings import as_plain, checked
from runkit.storage.paths import local_path
from runkit.storage.rundir import Record, RunDirectory
from skipnet.vision.compression.head import LinearProbe, with_class_names
from skipnet.vision.compression.judging import FEWEST_LABELS, Judge, hold_out
from skipnet.vision.compression.steps import Steps
from skipnet.vision.compression.strategies import Compression, onnx_logits
from skipnet.vision.compression.summary import Validation, updated
from skipnet.vision.data.checking import digests_of
from skipnet.vision.data.images import Images
from skipnet.vision.data.reading import read_dataset, read_images
from skipnet.vision.inference.runs import SYSTEM, CompressedRun, is_run, load_model
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.pruning.cutting import cost_of, least_cost
from skipnet.vision.settings import FLOAT_BITS, CompressSettings


def load_recipe(path: str | Path) -> CompressSettings:
    return runkit.settings.load_recipe(CompressSettings, path)


@together()
def compress(
    settings: CompressSettings,
    data: str | Path,
    out: str | Path,
    *,
    judge: str | Path | None = None,
) -> Record:
    """Prunes and quantises a model into `out`/model.onnx, or resumes or refreshes that run.

    Args:
        settings: The model, and how far to compress it.
        data: A folder with train/ and perhaps val/, or a tensorflow-datasets name.
        out: The run directory.
        judge: Class folders on which to judge the tolerance, instead of a part of train/.

    Returns:
        The figures of the result on val/ as it now is, with those of `dense` and `given` inside.

    Raises:
        UserError: If `out` holds a run of another model, other settings or other training images.
    """
    settings, path = checked(settings), local_path(out).expanduser()
    _check(settings, judge)
    (train, val), held_out = read_dataset(data), read_images(judge) if judge else None
    given = load_model(settings.model)
    start = _starting_model(given, settings)
    card = train.card_from(start.card)
    of_val, of_judge = (x and _fingerprint_of(x.labelled_for(card)) for x in (val, held_out))
    validation, digests = (
        Validation(val, _fingerprint(of_val or "", of_judge or "")),
        digests_of(train),
    )
    arrays = start.network.arrays
    description = {
        "settings": as_plain(settings),
        "model_fingerprint": _fingerprint(*arrays["stem"], *arrays["head"]),
        "data_fingerprint": _fingerprint(digests, train.labels, train.classes),
        "judged_images": held_out and len(held_out),
    } | _if_recorded(path, whole_model_fingerprint=given.fingerprint(), judge_fingerprint=of_judge)
    if settings.prune is None and held_out is None:
        train, held_out = hold_out(train, digests, settings.seed)

    def judge_of(baseline: Model, head: Record, images: Images) -> Judge:
        unseen = bool(judge) or not head["kept"]
        by_labels = settings.judge_by == "labels" or (
            settings.judge_by == "auto" and unseen and len(images) >= FEWEST_LABELS
        )
        labels = images.labelled_for(baseline.card).labels if by_labels else None
        return Judge(onnx_logits(baseline, images), labels)

    @on_leader
    def refresh(run: CompressedRun, summary: Record) -> None:
        dense, model = run.dense(), run.model()
        if run.export(model):
            say(f"{run.onnx}: was missing or out of date, so it was written again")
        if summary.get("measured_on") != validation.fingerprint:
            head = summary.get("head") or _head_of_earlier_release(start, train, settings.seed)
            figures = validation.figures(with_class_names(given, head), dense, model)
            if judge and held_out:
                figures |= judge_of(dense, head, held_out).verdict(onnx_logits(model, held_out))
            run.directory.finish(updated(summary, figures | {"head": head}))

    with RunDirectory.claim(path, SYSTEM, description) as directory:
        run = CompressedRun(directory)
        if summary := run.summary():
            refresh(run, summary)
        else:
            steps = Steps(run, settings, train, given, start, validation.fingerprint)
            compression = Compression(steps, val)
            verdict: Record
            if held_out is None:
                model, verdict = compression.to_budget(settings.prune or 0), {}
            else:
                judging = judge_of(steps.baseline, steps.head, held_out)
                model, verdict = compression.to_tolerance(judging, held_out)
            _finish(compression, validation, model, verdict)
        result = {key: x for key, x in (run.summary() or {}).items() if key != "superseded"}
        return {"run": str(out), "onnx": str(run.onnx)} | result


@on_leader
def _finish(
    compression: Compression, validation: Validation, model: Model, verdict: Record
) -> None:
    steps = compression.steps
    stages = {name: steps.run.seconds(name) for name in steps.taken}
    summary = validation.figures(steps.given, steps.baseline, model) | {
        "head": steps.head,
        "pruned": 1 - steps.cost(model) / steps.cost(steps.baseline),
        "curve": compression.curve,
        "seconds": sum(stages.values()),
        "stages": stages,
    }
    steps.run.finish(steps.baseline, model, summary | verdict)


@on_leader
def _if_recorded(path: Path, **entries: object) -> Record:
    """A run of an earlier release lacks some, and is still the same run."""
    stored = RunDirectory.open(path, SYSTEM).description if is_run(path) else entries
    return {key: value for key, value in entries.items() if key in stored}


def _head_of_earlier_release(start: Model, train: Images, seed: int) -> Record:
    """It replaced every head that did not name the classes."""
    head = LinearProbe(start, train, seed).choose_head(None)
    if head["kept"] and head["outputs"]:
        say("this run replaced a head that fits its classes; choose another --out to keep it")
    return head | {"kept": train.known_to(start.card)}


def _starting_model(given: Model, settings: CompressSettings) -> Model:
    model = given.dequantised()
    own = model.card.preprocessing
    if size := settings.image_size:
        resized = replace(own, size=size, resize=own.resize * size // own.size)
        model = replace(model, card=replace(model.card, preprocessing=resized))
    arguments = model.network, settings.budget, size or own.size
    if (settings.prune or 0) > (most := 1 - least_cost(*arguments) / cost_of(*arguments)):
        raise UserError(
            f"this model can lose only {most:.4f} of its {settings.budget}; lower --prune"
        )
    return model


def _check(s: CompressSettings, judge: str | Path | None) -> None:
    if judge and s.prune is not None:
        raise UserError("--judge is for choosing how far to prune; drop it or --prune")
    if s.mean_bits and s.bits >= s.mean_bits:
        raise UserError("--mean-bits mixes --bits with 8; give --bits below it")
    quantising = s.strategy != "prune-first" or s.activation_bits < 8 or s.qat_epochs
    if s.bits == FLOAT_BITS and quantising:
        raise UserError("--bits 32 stays float; drop --strategy, --activation-bits, --qat-epochs")
    if s.strategy == "joint" and not s.round_epochs:
        raise UserError("--strategy joint trains before each cut; give --round-epochs")


def _fingerprint_of(images: Images) -> str:
    return _fingerprint(digests_of(images), images.labels)


def _fingerprint(*arrays: object) -> str:
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:16]
