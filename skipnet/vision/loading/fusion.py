"""Folds a network of single operators into nodes that convolve, add and activate."""

from collections.abc import Callable

from skipnet.vision.model.graph import GATES, Activation, Graph, Node

_SELF_GATED: dict[Activation | None, Activation | None] = {
    gate: whole for whole, gate in GATES.items()
}
type Private = Callable[[str | None], Node | None]
"""The node of that name, if only the node in hand reads it."""


def fused(graph: Graph) -> Graph:
    """A folded node keeps its convolution's name, and runs where its last part did."""
    for fold in (_self_gate, _addition, _activation):
        for name in [node.name for node in graph]:
            graph = _folded(graph, name, fold)
    return graph


def _folded(graph: Graph, name: str, fold: Callable[[Node, Private, Graph], Node | None]) -> Graph:
    nodes = {node.name: node for node in graph}

    def private(other: str | None) -> Node | None:
        return nodes.get(other) if other and graph.readers(other) == [nodes[name]] else None

    if name not in nodes or (merged := fold(nodes[name], private, graph)) is None:
        return graph
    del nodes[merged.name]
    nodes[name] = merged
    return renamed(Graph(nodes.values()), {name: merged.name})


def renamed(graph: Graph, names: dict[str, str]) -> Graph:
    def of(name: str) -> str:
        return names.get(name, name)

    return Graph(
        n._replace(name=of(n.name), source=of(n.source), other=n.other and of(n.other))
        for n in graph
    )


def _self_gate(node: Node, private: Private, _: Graph) -> Node | None:
    """x * sigmoid(x), and its hard form."""
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op == "gate" else ():
        found = private(gate)
        if found and (found.op, found.source) == ("copy", x) and found.activation in _SELF_GATED:
            return found._replace(activation=_SELF_GATED[found.activation])
    return None


def _addition(node: Node, private: Private, graph: Graph) -> Node | None:
    """Where a block and its shortcut both end in a convolution, the block's takes the sum."""
    if node.op != "add" or node.source == node.other:
        return None
    convs = [c for c in map(private, node.inputs) if c and c.op == "conv" and c.other is None]
    if not convs:
        return None
    order = {other.name: index for index, other in enumerate(graph)}
    conv = max(convs, key=lambda conv: order.get(conv.source, -1))
    return conv._replace(other=node.other if conv.name == node.source else node.source)


def _activation(node: Node, private: Private, _: Graph) -> Node | None:
    before = private(node.source)
    if node.op == "copy" and before and before.activation is None:
        return before._replace(activation=node.activation)
    return None
