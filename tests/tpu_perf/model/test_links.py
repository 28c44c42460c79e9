import numpy as np

from tests.helpers import files_of
from tpu_perf.api import read_npz
from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.data.simulated.programs import Program, graph_arrays
from tpu_perf.model.per_node import links
from tpu_perf.model.ports import port_tensors


def new_program():
    return Program(np.random.default_rng(0), schema.FLOAT32)


def links_of(program, *nodes):
    graph = Graph("", *graph_arrays(program).values(), None)
    ports = port_tensors(graph, np.array(nodes))
    return ports, links.find_links(graph, ports)


def test_a_link_crosses_any_distance_and_follows_transposes():
    program = new_program()
    x = first = program.dense(program.add("parameter", (8, 16)), 32)
    for _ in range(300):
        x = program.add("tanh", (8, 32), x)
    _, found = links_of(program, first, program.dense(program.transpose(x, 1, 0), 4))
    assert (found.kinds.tolist(), found.distances.tolist()) == ([links.FLOW], [301])
    assert (found.ends.tolist(), found.ports.tolist()) == ([[0, 1]], [[0, 1]])
    assert found.axes[0, :, :2].tolist() == [[0, 1], [1, 0]]


def test_shared_operands_and_merging_outputs_are_linked():
    program = new_program()
    x = program.add("parameter", (8, 16))
    left, right = program.dense(x, 32), program.dense(x, 32)
    program.add("add", (8, 32), left, right)
    _, found = links_of(program, left, right)
    assert dict(zip(found.kinds.tolist(), found.ports.tolist(), strict=True)) == {
        links.SIBLING: [1, 1],
        links.MERGE: [0, 0],
    }


def test_operand_order_comes_from_shapes():
    program = new_program()
    weights, x = program.add("parameter", (16, 32)), program.add("parameter", (8, 16))
    dot = program.dot(x, weights)
    assert links_of(program, dot)[0].tolist() == [[dot, x, weights]]


def test_real_convolutions_get_the_kernel_that_their_window_describes(tpugraphs):
    graph, _ = read_npz(files_of(tpugraphs / "official", "layout:xla:default", "valid")[0])
    ports = port_tensors(graph, graph.options.nodes)
    nodes, _, kernels = ports[graph.opcodes[ports[:, 0]] == schema.OPCODE["convolution"]].T
    spatial_axes = graph.features[nodes, 101:104].astype(int)
    windows = graph.features[nodes, schema.WINDOW_SIZE][:, :3]
    assert np.array_equal(graph.dimensions[kernels[:, None], spatial_axes], windows)
