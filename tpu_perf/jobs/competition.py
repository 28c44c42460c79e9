"""Trains all five collections from their recipes and writes the submission."""

from dataclasses import replace
from pathlib import Path

from runkit.cli.console import say
from runkit.distributed import hosts
from runkit.errors import UserError
from runkit.settings import load_recipe
from runkit.storage.paths import local_path
from tpu_perf.data.collection import COLLECTIONS, slug
from tpu_perf.data.source import find_files
from tpu_perf.jobs.submission import submit
from tpu_perf.jobs.training.run import train
from tpu_perf.results import Submission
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
) -> Submission:
    """Train or resume a run for each collection, and write the submission.

    Args:
        data: The folder of TPUGraphs files. By default they are downloaded.
        out: Receives a run for each collection, and submission.csv.
        recipes: The folder with a recipe for each collection, such as tile_xla.toml.
        seed: For every run.
        max_minutes: The training time, which the collections share equally.
        transfer: Score a layout collection that has no train split with the other layout runs.

    Returns:
        What `submit` returns, and the validation metrics of the `collections`.

    Raises:
        UserError: As `train` and `submit` do, or if no collection has a train split.
    """
    plans, out, data, recipes = {}, local_path(out), data and local_path(data), local_path(recipes)
    for collection in COLLECTIONS:
        recipe = load_recipe(TrainSettings, recipes / f"{slug(collection)}.toml")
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
    submission = hosts.on_leader(submit)(paths, data, out / "submission.csv", transfer=transfer)
    submission["collections"] = {name: run["collections"][name] for name, run in runs.items()}
    return submission
