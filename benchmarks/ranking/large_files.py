"""Simulated files at real scale: parts of the real 21,918-node graph, with random configs."""

import zipfile

import numpy as np

from tpu_perf.data.graph import Graph

ROWS_AT_ONCE = 64


def write_large_file(path, graph: Graph, configurable, rows, seed):
    """Keeps `configurable` consecutive configurable nodes, their operands and all nodes between.

    The runtime is a sum of one random cost for each node's layout, with 0.1% noise.
    """
    rng, options = np.random.default_rng(seed), graph.options
    chosen = rng.integers(len(options.nodes) - configurable + 1) + np.arange(configurable)
    nodes = options.nodes[chosen]
    margin = max(0, len(graph.opcodes) * configurable // len(options.nodes) - np.ptp(nodes))
    between = np.arange(nodes[0] - margin, nodes[-1] + 1) % len(graph.opcodes)
    kept = np.union1d(between, graph.edges[np.isin(graph.edges[:, 0], nodes), 1])
    edges = graph.edges[np.isin(graph.edges, kept).all(axis=1)]

    layouts = options.layouts.astype(np.float32)
    costs = graph.bytes[options.nodes[options.owners]] * (3 + np.sin(layouts @ np.arange(18)))
    runtimes = []
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=2) as archive:
        with archive.open("node_config_feat.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, configurable, 18)}
            np.lib.format.write_array_header_1_0(member, header)
            for start in range(0, rows, ROWS_AT_ONCE):
                draws = rng.random((min(ROWS_AT_ONCE, rows - start), configurable))
                taken = options.starts[chosen] + (draws * options.sizes[chosen]).astype(int)
                member.write(layouts.take(taken, axis=0))
                runtimes.append(costs[taken].sum(axis=1) * rng.lognormal(0, 1e-3, len(taken)))
        for key, array in {
            "node_feat": graph.features[kept],
            "node_opcode": graph.opcodes[kept],
            "edge_index": np.searchsorted(kept, edges),
            "node_config_ids": np.searchsorted(kept, nodes),
            "config_runtime": np.concatenate(runtimes).astype(np.int64),
            "simulated": np.array(True),
        }.items():
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array(member, array)
    return len(kept)
