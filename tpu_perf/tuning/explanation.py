"""Which ops, and which copies between them, make one config slower than another."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from runkit.errors import UserError
from runkit.files import replacing
from runkit.rundir import Record
from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.data.npz import read_npz
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.model.layout import LayoutEncoder
from tpu_perf.model.links import Links, find_links, port_tensors
from tpu_perf.tuning.candidates import layouts_of

TERMS_DRAWN = 15


def explain(
    run: str | Path,
    file: str | Path,
    row: int = 0,
    against: int | None = None,
    picture: str | Path | None = None,
) -> Record:
    """Each term's `change` is a share of `against`'s predicted cost, and they add up to the whole.

    By default `against` is the row that the model ranks first.
    """
    ranker = Ranker.load(run)
    settings = ranker.settings.model
    if ranker.kind != "layout" or (settings.readout, settings.graph) != ("sum", "links"):
        raise UserError(f"{run}: has no cost for each op and copy; give a default layout run")
    graph, configs = read_npz(file, "layout")
    assert graph.options is not None
    if against is None:
        against = int(ranker.score(graph, configs.values).argmin())
    if not (0 <= row < len(configs.values) and 0 <= against < len(configs.values)):
        raise UserError(f"{file}: has rows 0 to {len(configs.values) - 1}; choose among them")
    pair = configs.take(np.array([row, against]))
    block, _ = LayoutEncoder(graph, settings).block(pair.values, 2)
    costs = ranker.state_costs(block)[block.states]
    changes = (costs[:, 0] - costs[:, 1]) / costs[:, 1].sum()

    ops, links = (
        len(graph.options.nodes),
        find_links(graph, port_tensors(graph, graph.options.nodes)),
    )
    layouts = layouts_of(graph.options, pair.values).reshape(2, ops, schema.PORTS, -1)
    order = np.argsort(-abs(changes), kind="stable")[: np.count_nonzero(changes)]
    result = {
        "row": row,
        "against": against,
        "change": float(changes.sum()),
        "change_in_ops": float(changes[:ops].sum()),
        "change_in_copies": float(changes[ops:].sum()),
        "measured_change": float(pair.seconds[0] / pair.seconds[1] - 1) if pair.labelled else None,
        "terms": [_term(graph, links, layouts, n) | {"change": float(changes[n])} for n in order],
        "simulated": ranker.run.description["simulated"] or graph.simulated,
    }
    if picture is not None:
        with replacing(Path(picture)) as partial:
            _draw(result, graph.name).savefig(partial, format="png", dpi=110)
    return result | {"picture": picture and str(picture)}


def _term(graph: Graph, links: Links, layouts: np.ndarray, index: int) -> Record:
    nodes = graph.options.nodes  # type: ignore[union-attr]
    if index < len(nodes):
        kind, tensor, ends = "op", nodes[index], [index]
        ports = [(index, port) for port in range(schema.PORTS)]
    else:
        link = index - len(nodes)
        kind, tensor, ends = "copy", links.tensors[link], links.ends[link].tolist()
        ports = list(zip(ends, links.ports[link].tolist(), strict=True))
    names = [f"{schema.OPCODE_NAMES[graph.opcodes[nodes[end]]]} {nodes[end]}" for end in ends]

    def spelled(config: np.ndarray) -> str:
        return " ".join("".join(str(a) for a in config[port] if a >= 0) or "-" for port in ports)

    return {
        "kind": kind,
        "name": names[0] if kind == "op" else f"copy, {' to '.join(names)}",
        "nodes": nodes[ends].tolist(),
        "shape": graph.dimensions[tensor, : graph.ranks[tensor]].astype(int).tolist(),
        "layouts": spelled(layouts[0]),
        "layouts_against": spelled(layouts[1]),
    }


def _draw(result: Record, name: str) -> Figure:
    terms, rest = result["terms"][:TERMS_DRAWN], result["terms"][TERMS_DRAWN:]
    bars = [(term["name"], term["change"], term["kind"]) for term in terms]
    for kind, plural in (("op", "ops"), ("copy", "copies")):
        if others := [term["change"] for term in rest if term["kind"] == kind]:
            bars.append((f"{len(others):,} other {plural}", sum(others), kind))
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["C0" if kind == "op" else "C1" for _, _, kind in bars]
    axes.barh(range(len(bars)), [100 * change for _, change, _ in bars], color=colours)
    axes.set_yticks(range(len(bars)), [label for label, _, _ in bars])
    axes.invert_yaxis()
    axes.axvline(0, color="black", linewidth=0.6)
    axes.set_xlabel(f"% of row {result['against']}'s predicted cost; ops in blue, copies in orange")
    title = "{name}: row {row} against row {against}, {change:+.1%}".format(
        name=name[:40], **result
    )
    figure.suptitle(title + " (simulated)" * result["simulated"], parse_math=False)
    return figure
