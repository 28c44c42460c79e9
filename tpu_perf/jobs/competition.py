"""Trains all five collections from their recipes and writes the submission."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from runkit.cli.console import say
from runkit.distributed import hosts
from runkit.errors import UserError
from runkit.settings import load_recipe
from runkit.storage.files import local_path
from tpu_perf.data.collection import COLLECTIONS, slug
from tpu_perf.data.source import find_files
from tpu_perf.jobs.submission import submit
from tpu_perf.jobs.training.run import train
from tpu_perf.settings import TrainSettings


@hosts.together()
def kaggle(
    data: str | Path | None = None,
    out: str | Path = "runs/kaggle",
    *,
    recipes: str | Path = "configs",
    seed: int = 0,
    max_minutes: float | None = None,
    transfer: bool = False,
) -> dict[str, Any]:
    """Each collection gets a run in `out` and an equal share of `max_minutes`. Resumable."""
    plans, out = {}, local_path(out)
    for collection in COLLECTIONS:
        recipe = load_recipe(TrainSettings, Path(recipes) / f"{slug(collection)}.toml")
        if data is None or find_files(data, collection, ["train"], optional=["train"])[0]:
            plans[collection] = replace(recipe, collection=(collection,))
        else:
            say(f"not training {collection}: {data} lacks its train split")
    if not plans:
        raise UserError(f"{data}: has no collection with a train split")

    runs = {}
    for collection, settings in plans.items():
        minutes = settings.loop.max_minutes if max_minutes is None else max_minutes / len(plans)
        loop = replace(settings.loop, seed=seed, max_minutes=minutes)
        runs[collection] = train(replace(settings, loop=loop), data, out / slug(collection))
    paths = [run["run"] for run in runs.values()]
    file = out / "submission.csv"
    submission = hosts.on_leader(submit)(paths, data, file, transfer=transfer)
    validation = {name: run["collections"][name] for name, run in runs.items()}
    return submission | {"collections": validation}
