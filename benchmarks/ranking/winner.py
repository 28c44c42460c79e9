"""The Kaggle winner's layout architecture in PyTorch, written from its description.

It keeps the configurable nodes and their neighbours, and runs two linear layers and two residual
SAGE blocks of width 256 on every (config, node) pair.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

WIDTH = 256
BATCH = 128
NUMERIC = 134
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BFLOAT16 = DEVICE == "cuda" or torch.backends.cpu.get_cpu_capability() == "AVX512"
"""Elsewhere it is emulated, and several times slower than float32."""


class PrunedGraph(NamedTuple):
    numeric: Tensor
    layouts: Tensor
    opcodes: Tensor
    edges: Tensor
    """Senders and receivers, in both directions."""
    configurable: Tensor
    configs: Tensor
    runtimes: np.ndarray


def load(path: Path, merge_duplicates: bool = False) -> PrunedGraph:
    with np.load(path) as file:
        features, ids, edges = file["node_feat"], file["node_config_ids"], file["edge_index"]
        opcodes, runtimes = file["node_opcode"], file["config_runtime"]
        configs = file["node_config_feat"].astype(np.int8)
    if merge_duplicates:
        fastest_first = np.argsort(runtimes)
        rows = fastest_first[np.unique(configs[fastest_first], axis=0, return_index=True)[1]]
        configs, runtimes = configs[rows], runtimes[rows]
    kept = np.union1d(ids, edges[np.isin(edges, ids).any(axis=1)])
    pruned = np.searchsorted(kept, edges[np.isin(edges, kept).all(axis=1)])
    features = features[kept]
    ranks = np.count_nonzero(features[:, 21:27], axis=1)
    layouts = np.where(np.arange(6) < ranks[:, None], features[:, NUMERIC:], -1)
    numeric = np.sign(features[:, :NUMERIC]) * np.log1p(abs(features[:, :NUMERIC]))
    both_ways, configurable = np.r_[pruned, pruned[:, ::-1]].T.copy(), np.searchsorted(kept, ids)
    numbers = (x.astype(np.int64) for x in (layouts, opcodes[kept], both_ways, configurable))
    tensors = (torch.from_numpy(x).to(DEVICE) for x in (numeric, *numbers, configs))
    return PrunedGraph(*tensors, runtimes)


class SageBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        half = WIDTH // 2
        self.own, self.neighbours = nn.Linear(WIDTH, half), nn.Linear(WIDTH, half, bias=False)
        self.excite = nn.Sequential(
            nn.Linear(half, half // 8), nn.ReLU(), nn.Linear(half // 8, half), nn.Sigmoid()
        )
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        centred = x - x.mean(dim=1, keepdim=True)  # Instance norm, over a config's nodes.
        normalised = centred * torch.rsqrt(centred.square().mean(dim=1, keepdim=True) + 1e-5)
        senders, receivers = edges
        messages = self.neighbours(normalised)  # Before the mean, where there is half as much.
        summed = torch.zeros_like(messages).index_add(1, receivers, messages[:, senders])
        degrees = torch.bincount(receivers, minlength=x.shape[1]).clamp(min=1)
        hidden = self.own(normalised) + summed / degrees[:, None]
        hidden = hidden * self.excite(hidden)
        across_configs = hidden * torch.softmax(hidden / self.temperature, dim=0)
        return x + nn.functional.gelu(torch.cat([hidden, across_configs], dim=-1))


class Winner(nn.Module):
    def __init__(self, training_graphs: Sequence[PrunedGraph]) -> None:
        super().__init__()
        numeric = torch.cat([graph.numeric for graph in training_graphs])
        self.mean, spread = numeric.mean(dim=0), numeric.std(dim=0)
        self.spread = torch.where(spread > 1e-3, spread, 1)
        self.slots, self.opcodes = nn.Embedding(7, 4), nn.Embedding(121, 16)
        # The first linear layer, in two parts, so that the nodes' part is not redone per config.
        self.from_node = nn.Linear(NUMERIC + 6 * 4 + 16, WIDTH)
        self.from_config = nn.Linear(18 * 4, WIDTH, bias=False)
        self.second = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.blocks = nn.ModuleList([SageBlock(), SageBlock()])
        self.output = nn.Linear(WIDTH, 1)
        self.to(DEVICE)

    def forward(self, graph: PrunedGraph, configs: Tensor, bfloat16: bool) -> Tensor:
        slots = torch.zeros(len(configs), len(graph.opcodes), 18, dtype=torch.long, device=DEVICE)
        slots[:, graph.configurable] = configs.long() + 1
        node = [
            (graph.numeric - self.mean) / self.spread,
            self.slots(graph.layouts + 1).flatten(1),
            self.opcodes(graph.opcodes),
        ]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            x = self.from_node(torch.cat(node, dim=1))
            x = self.second(x + self.from_config(self.slots(slots).flatten(2)))
            for block in self.blocks:
                x = block(x, graph.edges)
        return self.output(x.mean(dim=1, dtype=torch.float32)).squeeze(-1)

    @torch.inference_mode()
    def score(self, graph: PrunedGraph, batch: int = BATCH, bfloat16: bool = False) -> np.ndarray:
        parts = graph.configs.tensor_split(-(-len(graph.configs) // batch))
        return torch.cat([self(graph, part, bfloat16) for part in parts]).cpu().numpy()

    def loss(
        self, graph: PrunedGraph, rng: np.random.Generator, bfloat16: bool, batch: int = BATCH
    ) -> Tensor:
        """The pairwise hinge over `batch` of the graph's configs."""
        rows = rng.permutation(len(graph.runtimes))[:batch]
        scores = self(graph, graph.configs[rows], bfloat16)
        slower = torch.from_numpy(graph.runtimes[rows, None] > graph.runtimes[rows]).to(DEVICE)
        return torch.relu(1 - (scores[:, None] - scores))[slower].mean()
