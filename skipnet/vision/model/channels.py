"""Which channels must be removed together, as Torch-Pruning's DepGraph (Fang et al. 2023) finds."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from skipnet.vision.model.graph import HEAD, IMAGE
from skipnet.vision.model.network import ConvNet

type Kept = Mapping[str, Int[np.ndarray, " channels"]]
"""For each group. One that is absent keeps all its channels."""


class ChannelGroups(NamedTuple):
    """A group is named for the first convolution that writes it."""

    parts: dict[str, tuple[str, ...]]
    """Of each output, the groups that lie side by side in it. Only a concatenation has several."""
    widths: dict[str, int]
    units: dict[str, int]
    """Of each group that can be pruned: how many adjacent channels go at once."""

    def width(self, output: str, widths: Mapping[str, int]) -> int:
        return sum(widths.get(group, self.widths[group]) for group in self.parts[output])

    def slices(self, output: str) -> list[tuple[str, slice]]:
        """Where each of the output's groups lies."""
        ends = np.cumsum([self.widths[group] for group in self.parts[output]])
        pairs = zip(self.parts[output], ends.tolist(), strict=True)
        return [(group, slice(end - self.widths[group], end)) for group, end in pairs]

    def kept_of(self, output: str, kept: Kept) -> Int[np.ndarray, " channels"]:
        return np.concatenate(
            [
                part.start + kept.get(group, np.arange(self.widths[group]))
                for group, part in self.slices(output)
            ]
        )


def channel_groups(network: ConvNet) -> ChannelGroups:
    """An addition or a gate joins its inputs' groups. A depthwise or grouped convolution passes
    its input's on, and loses whole filter groups."""
    arrays = network.arrays
    parts: dict[str, tuple[str, ...]] = {IMAGE: (IMAGE,)}
    widths, units = {IMAGE: 3}, {IMAGE: 0}  # A unit of 0 cannot be pruned.

    def constrain(output: str, unit: int) -> None:
        for group in parts[output]:
            units[group] = math.lcm(units[group], unit if widths[group] % max(1, unit) == 0 else 0)

    def join(first: str, second: str) -> None:
        if [widths[g] for g in parts[first]] != [widths[g] for g in parts[second]]:
            constrain(first, 0)
            constrain(second, 0)
            return
        for place in range(len(parts[first])):
            older, newer = sorted((parts[first][place], parts[second][place]), key=[*widths].index)
            units[older] = math.lcm(units[older], units[newer])
            for name, groups in parts.items():
                parts[name] = tuple(older if group == newer else group for group in groups)

    for node in network.graph:
        name, source = node.name, node.source
        parts[name] = parts[source]
        if node.op == "conv":
            *_, inputs, outputs = arrays[name][0].shape
            passes_on = node.grouped and outputs == sum(map(widths.__getitem__, parts[source]))
            if not passes_on:
                parts[name], widths[name], units[name] = (name,), outputs, 1
            if node.grouped:
                constrain(source, inputs * passes_on)
                constrain(name, inputs * passes_on)
        if node.op == "concat":
            parts[name] += parts[str(node.other)]
        elif node.other:
            join(name, node.other)
    constrain(HEAD, 0)
    used = dict.fromkeys(group for groups in parts.values() for group in groups)
    return ChannelGroups(
        parts, {g: widths[g] for g in used}, {g: units[g] for g in used if units[g]}
    )
