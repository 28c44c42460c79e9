"""A CNN's wiring as plain data. Running, pruning, quantising and exporting all walk it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

IMAGE, STEM, FEATURES, HEAD = "image", "stem", "features", "head"
BASIS = ".basis"
"""Ends the name of the narrow half of a convolution that was split into two."""

type Op = Literal["conv", "max_pool", "average_pool", "mean_pool", "add", "gate", "concat", "copy"]
type Activation = Literal["relu", "relu6", "silu", "hard_swish", "gelu", "sigmoid", "hard_sigmoid"]
CLIPPING: tuple[Activation | None, ...] = (None, "relu", "relu6")
"""The activations that the ends of a quantiser's range apply for free."""
GATES: dict[Activation | None, Activation] = {"silu": "sigmoid", "hard_swish": "hard_sigmoid"}
"""These activations are x * gate(x)."""


class Node(NamedTuple):
    """`activation(op(source, other))`. A node's output has the node's name.

    A convolution adds `other` to its result. A gate multiplies by it, as in squeeze-excite.
    """

    name: str
    source: str
    op: Op = "conv"
    stride: int = 1
    activation: Activation | None = None
    other: str | None = None
    grouped: bool = False
    """Whether a convolution's filters each read only some channels, as depthwise ones do."""
    window: int = 3
    """The side of a pool, or of a convolution that has `padding`."""
    padding: tuple[int, int] | None = None
    """Before and after each side. By default it is half the window."""

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.source,) if self.other is None else (self.source, self.other)

    @property
    def dense(self) -> bool:
        """Whether it is a convolution whose every filter reads every channel."""
        return self.op == "conv" and not self.grouped

    @property
    def branch(self) -> str:
        """The name of a convolution's own output, before anything is added."""
        return f"{self.name}.branch" if self.op == "conv" and self.other else self.sum

    @property
    def sum(self) -> str:
        """The name of what the activation reads."""
        return self.name if self.activation in CLIPPING else f"{self.name}.sum"

    @property
    def gate(self) -> str:
        """The name of the factor in one of `GATES`."""
        return f"{self.name}.gate"

    @property
    def outputs(self) -> set[str]:
        return {self.branch, self.sum, self.gate, self.name}

    def margins(self, window: int) -> tuple[int, int]:
        return self.padding or (window // 2, window // 2)

    def side_after(self, side: int) -> int:
        if self.op == "mean_pool":
            return 1
        return (side + sum(self.margins(self.window)) - self.window) // self.stride + 1


class Graph(tuple[Node, ...]):
    """Nodes in the order in which they run."""

    def walk[T](self, images: T, step: Callable[[Node, T, T | None], T]) -> T:
        """The last node's value, where `step(node, source, other)` gives each node's."""
        values = {IMAGE: images}
        for index, node in enumerate(self):
            values[node.name] = step(node, values[node.source], values.get(node.other or ""))
            values = {name: values[name] for name in values.keys() & self.needed_after(index)}
        return values[self[-1].name]

    def needed_after(self, index: int) -> set[str]:
        """The outputs that must be kept once the node at `index` has run."""
        return {self[-1].name, *(name for node in self[index + 1 :] for name in node.inputs)}

    def convolutions(self) -> list[Node]:
        return [node for node in self if node.op == "conv"]

    def readers(self, name: str) -> list[Node]:
        return [node for node in self if name in node.inputs]

    def unpooled(self) -> "Graph":
        """With the head at every position, if it is linear in the maps. Its mean is the logits."""
        pool, head = self[-2:]
        if pool.op != "mean_pool" or pool.activation:
            return self
        return Graph((*self[:-2], head._replace(source=pool.source)))

    def droppable_blocks(self) -> dict[str, list[Node]]:
        """The nodes of each block whose shortcut is the identity, by the name of its last."""
        places, blocks = {node.name: index for index, node in enumerate(self)}, {}
        for last in self.convolutions():
            if last.other not in places:
                continue
            nodes = list(self[places[last.other] + 1 : places[last.name] + 1])
            known = {last.other, *(node.name for node in nodes)}
            closed = all(known.issuperset(node.inputs) for node in nodes)
            private = self.needed_after(places[last.name]).isdisjoint(n.name for n in nodes[:-1])
            if closed and private and last.activation in CLIPPING and last.name != HEAD:
                blocks[last.name] = nodes
        return blocks

    def without_block(self, block: list[Node]) -> "Graph":
        """What read the block's output reads its input instead."""
        gone = {node.name for node in block}
        [last] = (node for node in self if node.name == block[-1].name)

        def rewired(node: Node) -> Node:
            ends = (end for end in ("source", "other") if getattr(node, end) == last.name)
            return node._replace(**dict.fromkeys(ends, last.other))  # type: ignore[arg-type]

        return Graph(rewired(node) for node in self if node.name not in gone)

    def class_specific(self) -> frozenset[str]:
        """The last stage and the head, where a channel answers to only a few classes."""
        start = max((index for index, node in enumerate(self) if node.stride > 1), default=0)
        # A stage begins where only one output is handed on.
        while start and len(self.needed_after(start - 1) - {n.name for n in self[start:]}) > 1:
            start -= 1
        return frozenset(node.name for node in self[start:])

    def sides(self, size: int) -> dict[str, int]:
        """Of each output, for a square image."""
        sides = {IMAGE: size}
        for node in self:
            sides[node.name] = node.side_after(sides[node.source])
        return sides
