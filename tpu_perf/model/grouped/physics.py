"""What each option does to a TPU's registers, and what that should cost before any training."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tpu_perf.data import schema
from tpu_perf.model.features import BYTES_PER_SECOND, minor_sizes, padding_of
from tpu_perf.model.grouped.groups import Groups

type BySlot = Float[np.ndarray, "options 3"]

RELAYOUT = 0.03
"""What a new order costs even when it adds no padding, as a share of the slot's time."""


class Slots(NamedTuple):
    """The output and operand slots of each option. Shares are of the group's roofline time."""

    varies: BySlot
    """The share of ops whose slot is given, and differs between the group's options."""
    binds: BySlot
    """The share of ops in which this slot decides the layout that the arithmetic runs in."""
    flips: BySlot
    """The share of ops in which the slot has the worse order of its two minor axes."""
    binds_and_flips: BySlot
    log_waste: BySlot
    """Of the time lost to added padding, as a share of the whole graph's."""


def slots_of(groups: Groups) -> Slots:
    """The facts that the prior is made from, for each option of each group."""
    graph, options = groups.graph, groups.op_options
    tensors = groups.tensors[options.owners]
    nodes = tensors[:, 0]
    minor = options.layouts.reshape(-1, schema.PORTS, schema.MAX_RANK)[:, :, :2]
    is_reshape = graph.opcodes[nodes] == schema.OPCODE["reshape"]
    given = (minor[:, :, 0] >= 0) & (graph.ranks[tensors] > 1)
    flips, added = np.stack(
        [_against_reference(groups, tensors[:, p], minor[:, p], is_reshape) for p in range(3)], -1
    )
    seconds = graph.bytes[tensors] / BYTES_PER_SECOND
    seconds[:, 0] += groups.compute_seconds[options.owners]
    waste = groups.total(given * seconds * (added + RELAYOUT)) / groups.seconds.sum()

    # A depthwise convolution's weight gradient is an elementwise product with its input.
    batch_axis = graph.features[nodes, schema.CONV_BATCH_AXIS[0]].clip(0, schema.MAX_RANK - 1)
    is_depthwise_gradient = (batch_axis > 0) & (
        graph.dimensions[nodes, batch_axis.astype(int)] == 1
    )
    binds = ~is_reshape[:, None] & (np.arange(schema.PORTS) == is_depthwise_gradient[:, None])

    values = groups.slot_values
    differs = np.maximum.reduceat(values, groups.starts) > np.minimum.reduceat(
        values, groups.starts
    )
    return Slots(
        varies=groups.mean(given) * differs[groups.owners],
        binds=groups.mean(binds),
        flips=groups.mean(given * flips),
        binds_and_flips=groups.mean(given * flips * binds),
        log_waste=np.log(waste + 1e-5),
    )


def _against_reference(
    groups: Groups, tensors: np.ndarray, minor: np.ndarray, is_reshape: np.ndarray
) -> Float[np.ndarray, "2 op_options"]:
    """Whether the order is worse than its reference, and how many times the tensor it adds.

    The reference is the other order of the same two axes, or a reshape's layout in the graph.
    """
    graph = groups.graph
    untuned = graph.layouts[tensors]
    sizes = minor_sizes(graph, tensors, minor)
    reference_sizes = np.where(
        is_reshape[:, None], minor_sizes(graph, tensors, untuned[:, :2]), sizes[:, ::-1]
    )
    own, reference = (padding_of(x).prod(axis=1) for x in (sizes, reference_sizes))
    first, second = ((untuned == axis[:, None]).argmax(axis=1) for axis in minor.T)
    flips = (own > reference) | ((own == reference) & (first > second))

    # The compiler takes an axis of size 1 out of the lanes, and puts a spatial axis there.
    lanes = sizes[:, 0]
    degenerate = ~is_reshape & (sizes == 1).any(axis=1)
    flips = np.where(degenerate, (lanes > 1) & (lanes < schema.LANES), flips)
    reference = np.where(degenerate, np.where(lanes == 1, own, 1), reference)
    return np.stack([flips, np.maximum(own - reference, 0)])
