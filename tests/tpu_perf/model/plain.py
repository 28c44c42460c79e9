"""The per-node network the slow way: every node of one config, through `jraph.GraphNetwork`."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np

from tpu_perf.model.features import join, node_features, signed_log, transfer_seconds
from tpu_perf.model.layers import rms_norm
from tpu_perf.model.per_node.links import find_links, link_features
from tpu_perf.model.ports import NO_TENSOR, op_seconds, option_features, port_tensors


def plain_round(layer, nodes, senders, receivers, directions):
    degrees = np.bincount(receivers, minlength=len(nodes))
    inputs = rms_norm(nodes)
    hidden = layer.own(inputs)
    for direction, messages in enumerate(jnp.split(layer.message(inputs), 2, axis=1)):
        ends = senders[directions == direction], receivers[directions == direction]
        options = {"update_edge_fn": lambda edges, sent, *_: sent * edges}
        weights = np.ones(len(ends[0]))
        if layer.kind == "attention":
            vector = layer.attention[...][:, direction].ravel()
            options["attention_reduce_fn"] = jnp.multiply
            options["attention_logit_fn"] = lambda _, sent, received, __, vector=vector: (
                jax.nn.leaky_relu(jnp.hstack([received, sent]) @ vector, 0.2)[:, None]
            )
        elif layer.kind == "gcn":
            weights = 1 / np.sqrt((1 + degrees[ends[0]]) * (1 + degrees[ends[1]]))
        else:
            options["aggregate_edges_for_nodes_fn"] = jraph.segment_mean
        sizes = np.array([len(nodes)]), np.array([len(weights)])
        graph = jraph.GraphsTuple(messages, weights[:, None], ends[1], ends[0], None, *sizes)
        network = jraph.GraphNetwork(
            update_node_fn=lambda _, __, received, ___: received, **options
        )
        hidden += network(graph).nodes
    return nodes + layer.update(jax.nn.silu(hidden))


def plain_context(encoder, graph, settings):
    consumers, producers = graph.edges.T
    edges = (
        np.r_[producers, consumers],
        np.r_[consumers, producers],
        np.repeat([0, 1], len(consumers)),
    )
    every = np.arange(len(graph.opcodes))
    degrees = np.bincount(edges[1], minlength=len(every))
    features = node_features(graph, every, degrees, settings.shape_features)
    nodes = encoder.input(jnp.hstack([encoder.opcodes[...][graph.opcodes], features]))
    for layer in encoder.rounds:
        nodes = plain_round(layer, nodes, *edges)
    return rms_norm(nodes)


def plain_inputs(graph, settings, neighbours, choices):
    """Features, anchor nodes and rough cost of every node of the cost graph, with no table."""
    options = graph.options
    layouts = options.layouts[options.starts + choices]
    by_port = layouts.reshape(-1, 3, 6)
    ports = port_tensors(graph, options.nodes)
    tensors = np.where(ports == NO_TENSOR, ports[:, :1], ports)
    degrees = signed_log(neighbours.degrees[: len(ports)]) / 2
    ops = join((layouts + 1) / 3, np.zeros(len(ports)), degrees)
    if settings.shape_features:
        ops = join(ops, option_features(graph, tensors, by_port))
    if settings.graph == "links":
        links = find_links(graph, ports)
        asked, ends = by_port[links.ends, links.ports, :2], tensors[links.ends, links.ports]
        others = link_features(graph, links, ends, asked)
        anchors = np.column_stack([options.nodes[links.ends], links.tensors])
    else:
        fixed = np.setdiff1d(np.arange(len(graph.opcodes)), options.nodes)
        others, anchors = np.ones((len(fixed), 1)), np.column_stack([fixed] * 3)
    seconds = np.r_[
        op_seconds(graph, tensors).max(axis=1),
        transfer_seconds(graph.bytes[anchors[:, 2]]),
    ]
    return jax.scipy.linalg.block_diag(ops, others), np.r_[tensors, anchors], seconds


def plain_score(module, graph, settings, neighbours, features, anchors, seconds):
    context = plain_context(module.context, graph, settings)[anchors].reshape(len(anchors), -1)
    nodes = module.mix(jax.nn.silu(module.input(jnp.hstack([context, features]))))
    for layer in module.rounds:
        edges = neighbours.senders, neighbours.receivers, neighbours.directions
        nodes = plain_round(layer, nodes, *edges)
    if settings.readout == "pooled":
        return module.head(rms_norm(nodes).mean(axis=0))
    return jnp.log(jnp.sum(seconds * jax.nn.squareplus(module.head(nodes)) ** 2))
