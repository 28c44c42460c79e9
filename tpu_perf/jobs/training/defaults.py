"""Fills in the training settings that depend on the collection or on another run."""

from dataclasses import asdict, replace
from pathlib import Path

from runkit.cli.console import say
from runkit.distributed import hosts
from runkit.errors import UserError
from runkit.storage.rundir import MANIFEST, Record, RunDirectory
from tpu_perf.data.collection import COLLECTIONS, is_searched, kind_of
from tpu_perf.jobs.scoring import SYSTEM, Ranker
from tpu_perf.settings import ModelSettings, TrainSettings

BATCH_SHAPE = {"layout": (4, 1024), "tile": (32, 128)}
"""Default graphs per step and configs per graph."""


def with_batch_shape(settings: TrainSettings) -> TrainSettings:
    """Also refuses collections and folds that do not go together."""
    if not settings.collection:
        raise UserError(f"--collection is needed; choose from {', '.join(COLLECTIONS)}")
    if len(set(map(kind_of, settings.collection))) > 1:
        raise UserError("--collection mixes tile and layout; train a run for each kind")
    if settings.fold is not None and settings.fold >= (settings.folds or 0):
        raise UserError(f"--fold {settings.fold} needs --folds above it; folds count from 0")
    graphs, configs = BATCH_SHAPE[kind_of(settings.collection[0])]
    return replace(
        settings,
        collection=tuple(sorted(set(settings.collection))),
        graphs_per_step=settings.graphs_per_step or graphs,
        configs_per_graph=settings.configs_per_graph or configs,
    )


def with_model(settings: TrainSettings, start: Ranker | None, out: Path) -> TrainSettings:
    """Settles which network is trained, and whether it learns from frequencies."""
    model, is_layout = settings.model, kind_of(settings.collection[0]) == "layout"
    sets_node_options = (model.hops, model.graph, model.readout) != (0, "links", "sum")
    if start:
        model = _model_of(start, model)
    elif is_layout and model.network != "groups" and (stored := _unnamed_network(out)):
        asked = model.candidate_frequency
        frequency = stored["candidate_frequency"] if asked is None else asked
        model = replace(model, network=None, candidate_frequency=frequency)
    elif is_layout and not model.network:
        model = replace(model, network="nodes" if sets_node_options else "groups")
    if not (is_layout and model.network == "groups"):
        if settings.trust is not None:
            raise UserError("--trust applies only to the group network of a layout collection")
        return replace(
            settings, model=replace(model, candidate_frequency=bool(model.candidate_frequency))
        )

    if sets_node_options:
        raise UserError("--hops, --graph and --readout need --network nodes")
    asked, possible = settings.model.candidate_frequency, any(map(is_searched, settings.collection))
    if asked and not possible:
        say("note: only the default collections have frequencies to learn from")
    return replace(
        settings, model=replace(model, candidate_frequency=possible and asked is not False)
    )


def _model_of(start: Ranker, asked: ModelSettings) -> ModelSettings:
    """The weights fit only the model that they were trained in."""
    own, defaults = asdict(start.settings.model), asdict(ModelSettings())
    own["network"] = own["network"] or "nodes"
    if own["network"] == "groups":
        del own["candidate_frequency"]  # It changes no weight's shape.
    kept = {name: value for name, value in own.items() if value != getattr(asked, name)}
    for name, value in kept.items():
        if getattr(asked, name) != defaults[name]:
            raise UserError(
                f"{start.run.path}: has {name} {value}, so it cannot start a run with "
                f"{getattr(asked, name)}; leave out that setting, or --init-from"
            )
    if shown := [f"{name} {value}" for name, value in kept.items() if defaults[name] is not None]:
        say(f"keeping the model of {start.run.path}: {', '.join(shown)}")
    return start.settings.model


@hosts.on_leader
def _unnamed_network(out: Path) -> Record | None:
    """The model of a stored run that names no network. It is per-node, and resumes as that."""
    for path in (out, *out.glob("fold-*")):
        if (path / MANIFEST).is_file():
            model = RunDirectory.open(path, SYSTEM).description["settings"]["model"]
            return None if model.get("network") else model
    return None
