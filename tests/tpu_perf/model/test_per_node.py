from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import files_of, perturbed, rewrite
from tests.tpu_perf.model.plain import plain_inputs, plain_score
from tpu_perf.api import ModelSettings, read_npz
from tpu_perf.jobs.scorer import Scorer
from tpu_perf.model import buckets
from tpu_perf.model.grouped.table import Trust
from tpu_perf.model.network import Network
from tpu_perf.model.per_node import network as layout
from tpu_perf.model.per_node.cost_graph import CostGraph

DEFAULT = ModelSettings(network="nodes", width=12)
VARIANTS = {
    "default": DEFAULT,
    "attention": replace(DEFAULT, hops=2, context_rounds=1),
    "gcn": replace(DEFAULT, hops=1, context_rounds=1, layer="gcn"),
    "sage": replace(DEFAULT, hops=1, context_rounds=1, layer="sage"),
    "paper": replace(
        DEFAULT, hops=2, context_rounds=0, graph="whole", readout="pooled", shape_features=False
    ),
}


def scores_of(scorer, params, graph, values):
    return scorer.score(params, Trust(), scorer.network.encoder(graph), values)


def assert_equals_plain_pass(path, settings):
    graph, configs = read_npz(path)
    values, network = configs.values[:24], Network("layout", settings)
    neighbours = CostGraph(graph, settings).neighbours
    inputs = [plain_inputs(graph, settings, neighbours, row) for row in values]
    features, (_, anchors, seconds) = jnp.stack([row[0] for row in inputs]), inputs[0]
    block, _ = network.encoder(graph).block(values, len(values))
    block = buckets.pad(block, buckets.sizes_of(block) + 3)
    weights = np.random.default_rng(0).normal(size=len(values))

    def plain(params):
        module = network.module(params)
        return jax.vmap(
            lambda x: plain_score(module, graph, settings, neighbours, x, anchors, seconds)
        )(features)

    def with_gradients(score):
        return jax.jit(lambda p: (score(p), jax.grad(lambda q: score(q) @ weights)(p)))(
            perturbed(network)
        )

    ours, our_gradients = with_gradients(lambda params: network.scores(params, block))
    theirs, their_gradients = with_gradients(plain)
    assert np.ptp(theirs) > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    for a, b in zip(*map(jax.tree.leaves, (our_gradients, their_gradients)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * (1 + abs(b).max()))


@pytest.mark.parametrize("variant", VARIANTS)
def test_shared_states_give_the_scores_and_gradients_of_a_plain_pass(demo, variant):
    assert_equals_plain_pass(files_of(demo, "layout:nlp:random", "train")[0], VARIANTS[variant])


def test_shared_states_are_exact_on_a_real_transformer(tpugraphs):
    (path,) = files_of(tpugraphs / "official", "layout:nlp:random", "test")
    assert_equals_plain_pass(path, DEFAULT)


@pytest.mark.parametrize(
    ("collection", "hops"), [("layout:xla:random", 0), ("layout:xla:random", 1), ("tile:xla", 0)]
)
def test_a_score_ignores_padding_batching_and_other_rows(
    demo, tmp_path, monkeypatch, collection, hops
):
    path = files_of(demo, collection, "train")[0]
    graph, configs = read_npz(path)
    network = Network(graph.kind, replace(DEFAULT, hops=hops))
    params, scorer = perturbed(network), Scorer(network)
    together = scores_of(scorer, params, graph, configs.values)
    assert np.ptp(together) > 1e-3

    block, _ = network.encoder(graph).block(configs.values, len(together))
    np.testing.assert_allclose(jax.jit(network.scores)(params, block), together, atol=5e-6)

    monkeypatch.setattr(layout, "MAX_CONFIGS", 5)
    backwards = scores_of(scorer, params, graph, configs.values[::-1])
    np.testing.assert_allclose(backwards[::-1], together, atol=5e-6)

    row_keys = {"config_feat", "node_config_feat", "config_runtime", "config_runtime_normalizers"}
    one_row = {key: lambda x: x[7:8] for key in row_keys & set(np.load(path))}
    graph, configs = read_npz(rewrite(path, tmp_path / "alone.npz", **one_row))
    np.testing.assert_allclose(
        scores_of(scorer, params, graph, configs.values), together[7], atol=5e-6
    )


def test_candidate_frequency_is_used_only_when_asked_for(demo):
    graph, configs = read_npz(files_of(demo, "layout:xla:default", "train")[0])
    rarer = replace(graph, options=graph.options._replace(frequency=graph.options.frequency / 4))
    for asked in (False, True):
        scorer = Scorer(Network("layout", replace(DEFAULT, candidate_frequency=asked)))
        params = perturbed(scorer.network)
        pair = [scores_of(scorer, params, g, configs.values) for g in (graph, rarer)]
        assert np.array_equal(*pair) != asked


def test_a_block_is_cut_short_when_its_states_pass_the_bound(demo, monkeypatch):
    graph, configs = read_npz(files_of(demo, "layout:nlp:random", "train")[0])
    encoder = Network("layout", VARIANTS["attention"]).encoder(graph)
    whole, _ = encoder.block(configs.values)
    monkeypatch.setattr(layout, "MAX_STATES", len(whole.rounds[-1].own) // 2)
    block, count = encoder.block(configs.values)
    assert count < len(configs.values)
    assert len(block.rounds[-1].own) <= layout.MAX_STATES


def test_a_few_shapes_hold_graphs_of_very_different_sizes():
    rng = np.random.default_rng(0)
    samples = (np.geomspace(10, 2e5, 300)[:, None] * rng.uniform(0.5, 2, (300, 6))).astype(int)
    shapes = buckets.plan(samples, 100 * samples.sum(axis=1))
    chosen = {tuple(buckets.from_plan(shapes, sizes)) for sizes in samples}
    assert chosen == set(map(tuple, shapes))
    assert 1 < len(shapes) <= 4
    assert (buckets.from_plan(shapes, 2 * shapes[-1]) >= 2 * shapes[-1]).all()

    growing = buckets.GrowingShapes()
    assert all((growing.choose(sizes) >= sizes).all() for sizes in rng.permutation(samples))
    assert len(growing.shapes) < len(samples) / 10
