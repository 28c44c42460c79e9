"""A whole run: from a model's name and a folder of images to an ONNX file."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

import runkit.settings
from runkit.cli.console import say
from runkit.distributed.hosts import on_leader, together
from runkit.errors import UserError
from runkit.settings import as_plain, checked, defaults_of
from runkit.storage.paths import local_path
from runkit.storage.rundir import RunDirectory
from skipnet.vision.compression.head import LinearProbe
from skipnet.vision.compression.judging import FEWEST_LABELS, Judge, hold_out
from skipnet.vision.compression.stages import Stages
from skipnet.vision.compression.steps import Steps
from skipnet.vision.compression.strategies import Compression
from skipnet.vision.compression.summary import EvalSet, updated
from skipnet.vision.data.digests import digests_of
from skipnet.vision.data.images import Images
from skipnet.vision.data.reading import read_dataset, read_images
from skipnet.vision.inference.evaluation import onnx_logits
from skipnet.vision.inference.results import CompressResult, Head, Summary, Verdict
from skipnet.vision.inference.runs import DENSE_FILE, MODEL_FILE, SYSTEM, CompressedRun, load_model
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import HEAD, STEM
from skipnet.vision.pruning.planning import most_prunable
from skipnet.vision.settings import FLOAT_BITS, CompressSettings


def load_recipe(path: str | Path) -> CompressSettings:
    """Reads the settings in the TOML file `path`. A bad key or value raises `UserError`."""
    return runkit.settings.load_recipe(CompressSettings, path)


@together()
def compress(
    settings: CompressSettings,
    data: str | Path,
    out: str | Path,
    *,
    judge: str | Path | None = None,
) -> CompressResult:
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
    settings, path = checked(settings), local_path(out)
    _check(settings, judge)
    (train, val), held_out = (
        read_dataset(data),
        read_images(judge, labelled=False) if judge else None,
    )
    _check_labels(settings, train, held_out)
    settings = replace(settings, budget="parameters") if settings.megabytes else settings
    start = _starting_model(given := load_model(settings.model, settings.preprocessing), settings)
    card = train.card_from(start.card)
    labelled = (x and x.labelled_for(card) for x in (val, held_out))
    of_val, of_judge = (x and _fingerprint(digests_of(x), x.labels) for x in labelled)
    eval_set = EvalSet(val, _fingerprint(of_val or "", of_judge or ""))
    digests, arrays = digests_of(train), start.network.arrays
    # A run of an earlier release lacks these, and is still the same run.
    later = {"network_fingerprint": given.fingerprint(), "judge_fingerprint": of_judge}
    defaults = {"settings": defaults_of(CompressSettings), **later}
    description = {
        "settings": as_plain(settings),
        "model_fingerprint": _fingerprint(*arrays.get(STEM, ()), *arrays[HEAD]),
        "data_fingerprint": _fingerprint(digests, train.labels, train.classes),
        "judged_images": held_out and len(held_out),
    } | later
    has_target = settings.speed_up or settings.megabytes
    if settings.prune is None and not has_target and held_out is None:
        train, held_out = hold_out(train, digests, settings.seed)

    def judge_of(baseline: Model, head: Head, images: Images) -> Judge:
        enough = (judge or not head["kept"]) and images.classes and len(images) >= FEWEST_LABELS
        by_labels = settings.judge_by == "labels" or (settings.judge_by == "auto" and enough)
        labels = images.labelled_for(baseline.card).labels if by_labels else None
        return Judge(onnx_logits(baseline, images), labels)

    def compressed() -> Summary:
        steps = Steps.beginning(stages, settings, train, given, start)
        compression = Compression(steps, val)
        if has_target:
            result = compression.to_target(), Verdict()
        elif held_out is None:
            result = compression.to_budget(settings.prune or 0), Verdict()
        else:
            judging = judge_of(steps.baseline, steps.head, held_out)
            result = compression.to_tolerance(judging, held_out)
        return _saved(run, compression, eval_set, given, *result)

    @on_leader
    def remeasured(summary: Summary) -> Summary:
        dense, model = run.dense(), run.model()
        head = summary.get("head") or _head_of_earlier_release(start, train, settings.seed)
        figures = eval_set.figures(given, head, dense, model)
        if judge and held_out:
            figures |= judge_of(dense, head, held_out).verdict(onnx_logits(model, held_out))
        return updated(summary, figures)

    with RunDirectory.claim(path, SYSTEM, description, defaults=defaults) as directory:
        run, stages = CompressedRun(directory), Stages(directory, eval_set.key)
        if stored := run.summary():
            _repair(run)
        summary = directory.once(
            lambda: remeasured(stored) if stored else compressed(),
            valid=lambda summary: summary.get("measured_on") == eval_set.key,
        )
        stages.drop_models()
        summary.pop("superseded", None)
        return cast(CompressResult, {"run": str(path), "onnx": str(run.onnx), **summary})


@on_leader
def _saved(
    run: CompressedRun,
    compression: Compression,
    eval_set: EvalSet,
    given: Model,
    model: Model,
    verdict: Verdict,
) -> Summary:
    steps, budget = compression.steps, compression.steps.settings.budget
    steps.baseline.save(run.directory.path / DENSE_FILE)
    model.save(run.directory.path / MODEL_FILE)
    run.export(model)
    return {
        **verdict,
        **eval_set.figures(given, steps.head, steps.baseline, model),
        "pruned": 1 - model.cost(budget) / steps.baseline.cost(budget),
        "curve": compression.curve,
        "seconds": sum(steps.stages.seconds.values()),
        "stages": steps.stages.seconds,
    }


@on_leader
def _repair(run: CompressedRun) -> None:
    run.dense()  # It cannot be made again, so damage to it must not pass in silence.
    if run.export(run.model()):
        say(f"{run.onnx}: was missing or out of date, so it was written again")


def _head_of_earlier_release(start: Model, train: Images, seed: int) -> Head:
    """It replaced every head that did not name the classes."""
    head = LinearProbe(start, train, seed).choose_head(None)
    if head["kept"] and head["outputs"]:
        say("this run replaced a head that fits its classes; choose another --out to keep it")
    return {**head, "kept": train.known_to(start.card)}


def _starting_model(given: Model, settings: CompressSettings) -> Model:
    model, budget = given.dequantised(), settings.budget
    size = settings.image_size or model.card.preprocessing.size
    if not model.takes(size):
        raise UserError(f"{settings.model}: cannot take images of {size} pixels; drop --image-size")
    model = model.at(size, settings.crop)
    if (settings.prune or 0) > (most := most_prunable(model, budget)):
        raise UserError(f"this model can lose only {most:.4f} of its {budget}; lower --prune")
    return model


def _check(s: CompressSettings, judge: str | Path | None) -> None:
    goals = {"--judge": judge, "--prune": s.prune, "--speed-up": s.speed_up}
    goals |= {"--megabytes": s.megabytes}
    if len(given := [flag for flag, value in goals.items() if value is not None]) > 1:
        raise UserError(f"{given[0]} is for choosing how far to prune; drop it or {given[1]}")
    if s.mean_bits and s.bits >= s.mean_bits:
        raise UserError("--mean-bits mixes --bits with 8; give --bits below it")
    quantising = s.strategy != "prune-first" or s.activation_bits < 8 or s.qat_epochs
    if s.bits == FLOAT_BITS and quantising:
        raise UserError("--bits 32 stays float; drop --strategy, --activation-bits, --qat-epochs")
    if s.strategy == "joint" and not s.round_epochs:
        raise UserError("--strategy joint trains before each round; give --round-epochs")


def _check_labels(s: CompressSettings, train: Images, judge: Images | None) -> None:
    wanted = {
        "--new-head": s.new_head and train,
        "--label-weight": s.label_weight and train,
        "--judge-by labels": s.judge_by == "labels" and (judge or train),
    }
    for flag, images in wanted.items():
        if isinstance(images, Images) and not images.classes:
            raise UserError(f"{images.origin}: has no class folders, which {flag} needs; drop that")


def _fingerprint(*arrays: object) -> str:
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:16]
