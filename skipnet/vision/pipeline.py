"""A whole run: from a model's name and a folder of images to an ONNX file."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

import runkit.settings
from runkit.errors import UserError
from runkit.hosts import on_leader, together
from runkit.rundir import Record, RunDirectory
from runkit.settings import as_plain, checked
from skipnet.vision.data.checking import digests_of
from skipnet.vision.data.images import Images
from skipnet.vision.data.reading import read_dataset, read_images
from skipnet.vision.evaluation import measure
from skipnet.vision.judging import FEWEST_LABELS, Judge, hold_out
from skipnet.vision.model import Model
from skipnet.vision.pruning.cutting import cost_of, least_cost
from skipnet.vision.runs import SYSTEM, CompressedRun, load_model
from skipnet.vision.settings import FLOAT_BITS, CompressSettings
from skipnet.vision.steps import Steps
from skipnet.vision.strategies import Compression, onnx_logits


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
    """`judge` holds class folders on which to judge the tolerance, instead of a part of train/."""
    settings = checked(settings)
    _check(settings, judge)
    (train, validation), held_out = read_dataset(data), read_images(judge) if judge else None
    start = _starting_model(settings)
    card = train.card_from(start.card)
    for images in filter(None, (validation, held_out)):
        digests_of(images.labelled_for(card))
    digests = digests_of(train)
    arrays = start.network.arrays
    description = {
        "settings": as_plain(settings),
        "model_fingerprint": _fingerprint(*arrays["stem"], *arrays["head"]),
        "data_fingerprint": _fingerprint(digests, train.labels, train.classes),
        "judged_images": held_out and len(held_out),
    }
    if settings.prune is None and held_out is None:
        train, held_out = hold_out(train, digests, settings.seed)

    with RunDirectory.claim(Path(out).expanduser(), SYSTEM, description) as directory:
        run = CompressedRun(directory)
        if directory.summary() is None:
            steps = Steps(run, settings, train.labelled_for(card), start)
            compression = Compression(steps, validation)
            verdict: Record
            if held_out is None:
                model, verdict = compression.to_budget(settings.prune or 0), {}
            else:
                unseen = bool(judge) or card != start.card
                model, verdict = compression.to_tolerance(_judge(steps, held_out, unseen), held_out)
            _finish(compression, model, verdict)
        return {"run": str(out), "onnx": str(run.onnx)} | (directory.summary() or {})


def _judge(steps: Steps, held_out: Images, unseen: bool) -> Judge:
    asked = steps.settings.judge_by
    by_labels = asked == "labels" or (asked == "auto" and unseen and len(held_out) >= FEWEST_LABELS)
    labels = held_out.labelled_for(steps.dense.card).labels if by_labels else None
    return Judge(onnx_logits(steps.dense, held_out), labels)


@on_leader
def _finish(compression: Compression, model: Model, verdict: Record) -> None:
    steps = compression.steps
    before, dense_logits = measure(steps.dense, compression.validation)
    after, logits = measure(model, compression.validation)
    if logits is not None and dense_logits is not None:
        after["agreement"] = float(100 * (logits.argmax(1) == dense_logits.argmax(1)).mean())
    stages = {name: steps.run.seconds(name) for name in steps.taken}
    summary = after | {
        "pruned": 1 - steps.cost(model) / steps.cost(steps.dense),
        "dense": before,
        "curve": compression.curve,
        "seconds": sum(stages.values()),
        "stages": stages,
    }
    steps.run.finish(steps.dense, model, summary | verdict)


def _starting_model(settings: CompressSettings) -> Model:
    model = load_model(settings.model).dequantised()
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


def _fingerprint(*arrays: object) -> str:
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:16]
