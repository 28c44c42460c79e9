"""Which groups of ops make one config slower than another."""

from pathlib import Path
from typing import Literal, cast

import numpy as np
from matplotlib.figure import Figure

from runkit.errors import UserError
from runkit.storage.files import replacing
from runkit.storage.outputs import plot_path
from runkit.storage.paths import local_path
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.tuning.measuring.spaces import SOURCE_LINES
from tpu_perf.tuning.results import Explanation, Term

TERMS_DRAWN = 15


def explain(
    run: str | Path,
    file: str | Path,
    row: int = 0,
    against: int | None = None,
    picture: str | Path | None = None,
) -> Explanation:
    """Split the predicted difference between two rows among the groups in which they differ.

    Args:
        run: A layout run.
        file: A layout file, with or without labels.
        row: The row to explain.
        against: By default, the row that the model ranks first.
        picture: Where to write a PNG of the result.

    Returns:
        `terms`, largest first. Their `change`s add up to the whole `change`, relative to `against`.
        It is a change in runtime only if `is_runtime`: a ranking loss learns an order, and no
        scale. A term's `share` is of the sum of the changes' sizes. Its `lines` say where its ops
        are in the code of a featurised function.

    Raises:
        UserError: If the run is for tiles, or a row is out of range.
    """
    path = plot_path(picture, inputs=[file]) if picture else None
    ranker = Ranker.load(run)
    if ranker.kind != "layout":
        raise UserError(f"{run}: is a tile run, which has no groups of ops; give a layout run")
    graph, configs = read_npz(file, "layout")
    if against is None:
        against = int(ranker.score(graph, configs.values, frequency=True).argmin())
    if not (0 <= row < len(configs.values) and 0 <= against < len(configs.values)):
        raise UserError(f"{file}: has rows 0 to {len(configs.values) - 1}; choose among them")

    # Walk from one row to the other a group at a time. For a table of costs, any order is the same.
    pair, groups = configs.take(np.array([row, against])), Groups(graph)
    own, other = pair.values[:, groups.leaders]
    differing = np.flatnonzero(own != other)
    turns = np.searchsorted(differing, groups.of_op)
    walk = np.where(np.arange(len(differing) + 1)[:, None] > turns, *pair.values)
    scores = ranker.score(graph, walk, frequency=True)
    changes = np.diff(np.exp(scores - scores[0]))

    terms, lines = [], _source_lines(file, len(groups.of_op))
    for index in np.argsort(-abs(changes), kind="stable")[: np.count_nonzero(changes)]:
        group = differing[index]
        term = {
            **groups.described(group, own[group]),
            "layouts_against": groups.described(group, other[group])["layouts"],
            "lines": sorted(set(lines[groups.of_op == group].tolist()) - {""}),
            "change": float(changes[index]),
            "share": float(changes[index] / abs(changes).sum()),
        }
        terms.append(cast(Term, term))
    result: Explanation = {
        "row": row,
        "against": against,
        "change": float(changes.sum()),
        "is_runtime": ranker.settings.loss == "mse",
        "measured_change": float(pair.seconds[0] / pair.seconds[1] - 1) if pair.labelled else None,
        "terms": terms,
        "simulated": ranker.run.description["simulated"] or graph.simulated,
        "picture": str(path) if path else None,
    }
    if path:
        with replacing(path) as partial:
            _draw(result, graph.name).savefig(partial, format="png", dpi=110)
    return result


def _source_lines(file: str | Path, ops: int) -> np.ndarray:
    """Only a featurised function has them."""
    with np.load(local_path(file)) as arrays:
        return np.resize(arrays.get(SOURCE_LINES, [""]), ops).astype(str)


def _draw(result: Explanation, name: str) -> Figure:
    key: Literal["change", "share"] = "change" if result["is_runtime"] else "share"
    bars = [(term["name"], term[key]) for term in result["terms"][:TERMS_DRAWN]]
    if rest := result["terms"][TERMS_DRAWN:]:
        bars.append((f"{len(rest):,} other groups", sum(term[key] for term in rest)))
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(bars)), [100 * size for _, size in bars])
    axes.set_yticks(range(len(bars)), [label for label, _ in bars])
    axes.invert_yaxis()
    axes.axvline(0, color="black", linewidth=0.6)
    whole = f"row {result['against']}'s runtime" if result["is_runtime"] else "the differences"
    axes.set_xlabel(f"% of {whole}, as predicted")
    title = f"{name[:40]}: row {result['row']} against row {result['against']}"
    figure.suptitle(title + " (simulated)" * result["simulated"], parse_math=False)
    return figure
