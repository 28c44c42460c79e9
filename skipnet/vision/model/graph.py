"""A ResNet's wiring as plain data. Running, pruning, quantising and exporting all walk it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

IMAGE, FEATURES, HEAD = "image", "features", "head"


class Node(NamedTuple):
    """A convolution is `relu(conv(source) + residual)`. A node's output has the node's name."""

    name: str
    source: str
    op: Literal["conv", "max_pool", "mean_pool"] = "conv"
    stride: int = 1
    relu: bool = False
    residual: str | None = None

    @property
    def block(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def branch(self) -> str:
        """The name of the convolution's own output, before any residual is added."""
        return f"{self.name}.branch" if self.residual else self.name


class Graph(tuple[Node, ...]):
    """Nodes in the order in which they run."""

    def walk[T](self, images: T, step: Callable[[Node, T, T | None], T]) -> T:
        """The last node's value, where `step(node, source, residual)` gives each node's."""
        values = {IMAGE: images}
        for index, node in enumerate(self):
            values[node.name] = step(node, values[node.source], values.get(node.residual or ""))
            values = {name: values[name] for name in values.keys() & self.needed_after(index)}
        return values[self[-1].name]

    def needed_after(self, index: int) -> set[str | None]:
        """The outputs that must be kept once the node at `index` has run."""
        later = self[index + 1 :]
        return {self[-1].name, *(node.source for node in later), *(node.residual for node in later)}

    def convolutions(self) -> list[Node]:
        return [node for node in self if node.op == "conv"]

    def unpooled(self) -> "Graph":
        """With the head at every position. It is linear, so the mean of its maps is the logits."""
        return Graph((*self[:-2], self[-1]._replace(source=self[-2].source)))

    def channel_groups(self) -> dict[str, str]:
        """For each output, the first one with the same channels. Those must be pruned together."""
        found = {IMAGE: IMAGE}
        for node in self:
            shared = node.residual if node.op == "conv" else node.source
            found[node.name] = found[shared] if shared else node.name
        return found

    def droppable_blocks(self) -> dict[str, Node]:
        """The blocks whose shortcut is the identity, each with its last node."""
        projected = {node.block for node in self if node.name.endswith(".shortcut")}
        return {node.block: node for node in self if node.residual and node.block not in projected}

    def without_block(self, block: str) -> "Graph":
        """What read the block's output reads its input instead."""
        last = self.droppable_blocks()[block]

        def rewired(node: Node) -> Node:
            ends = (end for end in ("source", "residual") if getattr(node, end) == last.name)
            return node._replace(**dict.fromkeys(ends, last.residual))  # type: ignore[arg-type]

        return Graph(rewired(node) for node in self if node.block != block)

    def last_stage(self) -> str:
        """What the names of its nodes start with."""
        return self[-3].name.partition(".")[0] + "."

    def class_specific(self) -> frozenset[str]:
        """The last stage and the head, where a channel answers to only a few classes."""
        return frozenset({HEAD, *(n.name for n in self if n.name.startswith(self.last_stage()))})

    def positions(self, size: int) -> dict[str, int]:
        """The height times the width of each output, for a square image."""
        sides = {IMAGE: size}
        for n in self:
            sides[n.name] = 1 if n.op == "mean_pool" else -(-sides[n.source] // n.stride)
        return {name: side**2 for name, side in sides.items()}


def resnet_graph(stages: Sequence[Sequence[Sequence[int]]], projected: Iterable[str]) -> Graph:
    """`stages` holds the strides of each block's convolutions; `projected` names the shortcuts."""
    shortcuts = set(projected)
    nodes = [Node("stem", IMAGE, stride=2, relu=True), Node("pool", "stem", "max_pool", 2)]
    for stage, blocks in enumerate(stages, 1):
        for index, strides in enumerate(blocks):
            block = f"stage{stage}.{index}"
            source = residual = nodes[-1].name
            if f"{block}.shortcut" in shortcuts:
                nodes.append(Node(f"{block}.shortcut", source, stride=max(strides)))
                residual = nodes[-1].name
            for number, stride in enumerate(strides, 1):
                added = residual if number == len(strides) else None
                nodes.append(Node(f"{block}.conv{number}", source, "conv", stride, True, added))
                source = nodes[-1].name
    return Graph((*nodes, Node(FEATURES, nodes[-1].name, "mean_pool"), Node(HEAD, FEATURES)))
