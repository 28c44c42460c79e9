"""A whole run: from a model's name and a folder of images to an ONNX file."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

import runkit.settings
from runkit.devices import keep_compiled_programs
from runkit.errors import UserError
from runkit.rundir import Record, RunDirectory
from runkit.settings import as_plain, checked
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


def compress(
    settings: CompressSettings,
    data: str | Path,
    out: str | Path,
    *,
    judge: str | Path | None = None,
) -> Record:
    """`judge` holds class folders on which to judge the tolerance, instead of a part of train/."""
    keep_compiled_programs()
    settings = checked(settings)
    _check(settings, judge)
    (train, validation), held_out = read_dataset(data), read_images(judge) if judge else None
    start = _starting_model(settings)
    card = train.card_from(start.card)
    for images in filter(None, (validation, held_out)):
        images.labelled_for(card).digests()
    digests = train.digests()
    description = {
        "settings": as_plain(settings),
        "model_fingerprint": _fingerprint(
            *start.network.arrays["stem"], *start.network.arrays["head"]
        ),
        "data_fingerprint": _fingerprint(digests, train.labels, train.classes),
        "judged_images": held_out and len(held_out),
    }
    if settings.prune is None and held_out is None:
        train, held_out = hold_out(train, digests, settings.seed)

    with RunDirectory.claim(Path(out).expanduser(), SYSTEM, description) as directory:
        run = CompressedRun(directory)
        if directory.summary() is None:
            steps = Steps(run, settings, train.labelled_for(card), start)
            _compress(
                Compression(steps, validation), held_out, unseen=bool(judge) or card != start.card
            )
        return {"run": str(out), "onnx": str(run.onnx)} | (directory.summary() or {})


def _compress(compression: Compression, held_out: Images | None, unseen: bool) -> None:
    steps = compression.steps
    settings, dense = steps.settings, steps.dense
    verdict: Record = {}
    if held_out is None:
        model = compression.to_budget(settings.prune or 0)
    else:
        enough = settings.judge_by == "auto" and unseen and len(held_out) >= FEWEST_LABELS
        labels = (
            held_out.labelled_for(dense.card).labels
            if enough or settings.judge_by == "labels"
            else None
        )
        model, verdict = compression.to_tolerance(
            Judge(onnx_logits(dense, held_out), labels), held_out
        )
    (before, dense_logits), (after, logits) = (
        measure(m, compression.validation) for m in (dense, model)
    )
    if logits is not None and dense_logits is not None:
        after["agreement"] = float(100 * (logits.argmax(1) == dense_logits.argmax(1)).mean())
    summary = (
        after | verdict | {"pruned": 1 - steps.cost(model) / steps.cost(dense), "dense": before}
    )
    stages = {name: steps.run.seconds(name) for name in steps.taken}
    steps.run.finish(
        dense,
        model,
        summary | {"curve": compression.curve, "seconds": sum(stages.values()), "stages": stages},
    )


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


def _check(settings: CompressSettings, judge: str | Path | None) -> None:
    s = settings
    problems = {
        "--judge is for choosing how far to prune; drop it or --prune": judge
        and s.prune is not None,
        "--mean-bits mixes --bits with 8; give --bits below it": s.mean_bits
        and s.bits >= s.mean_bits,
        "--bits 32 quantises nothing; drop --strategy, --activation-bits and --qat-epochs": s.bits
        == FLOAT_BITS
        and (s.strategy != "prune-first" or s.activation_bits < 8 or s.qat_epochs),
        "--strategy joint trains before each cut; give --round-epochs": s.strategy == "joint"
        and not s.round_epochs,
    }
    if problem := next((message for message, found in problems.items() if found), None):
        raise UserError(problem)


def _fingerprint(*arrays: object) -> str:
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:16]
