"""Rankers that learn nothing. Each gives a program's scores."""

import numpy as np

from tpu_perf.data import schema
from tpu_perf.model.features import BYTES_PER_SECOND
from tpu_perf.model.grouped.frequency import survival_of
from tpu_perf.model.grouped.physics import slots_of
from tpu_perf.model.grouped.prior import prior_of
from tpu_perf.model.per_node.links import find_links
from tpu_perf.tuning.measuring.candidates import layouts_of


def surprise(program):
    options = program.graph.options
    return -np.log(options.frequency.astype(float))[options.starts + program.configs].sum(axis=1)


def changed_outputs(program):
    options = program.graph.options
    outputs = layouts_of(options, program.configs)[:, :, : schema.MAX_RANK]
    multiplies = program.graph.opcodes[options.nodes] != schema.OPCODE["reshape"]
    return ((outputs != outputs[0]).any(axis=2) & multiplies).sum(axis=1)


def rare_options(program):
    frequency = program.graph.options.frequency[program.groups.leading_options]
    return (frequency < 0.03)[program.options].sum(axis=1)


def prior(program, frequency):
    survival = survival_of(program.groups) if frequency else None
    return prior_of(slots_of(program.groups), survival).costs[program.options].sum(axis=1)


def prior_with_copies(program, frequency):
    """Interactions between groups: a copy wherever two linked slots disagree on the lanes."""
    graph, groups = program.graph, program.groups
    links = find_links(graph, groups.ports)
    lanes = layouts_of(graph.options, program.configs)[:, :, :: schema.MAX_RANK]
    asked = lanes[:, links.ends, links.ports]
    renamed = links.axes[np.arange(len(links.ends))[:, None], [0, 1], asked]
    disagree = (renamed[:, :, 0] != renamed[:, :, 1]) & (asked >= 0).all(axis=2)
    between_groups = np.ptp(groups.of_op[links.ends], axis=1) > 0
    copies = 2 * graph.bytes[links.tensors] / BYTES_PER_SECOND / groups.seconds.sum()
    return prior(program, frequency) + disagree @ (copies * between_groups)
