from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.stats import kendalltau

from tests.helpers import files_of, perturbed, rewrite
from tests.tpu_perf.model.plain import plain_context
from tpu_perf.api import ModelSettings, read_npz
from tpu_perf.data import schema
from tpu_perf.jobs.scorer import Scorer
from tpu_perf.model import buckets
from tpu_perf.model.grouped import encoder
from tpu_perf.model.grouped.frequency import shows_a_search
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.model.grouped.physics import slots_of
from tpu_perf.model.grouped.table import Trust
from tpu_perf.model.network import Network

SETTINGS = ModelSettings(network="groups", width=12, candidate_frequency=True)
SEARCHED = "layout:xla:default"


@pytest.fixture(scope="module")
def scorer():
    return Scorer(Network("layout", SETTINGS))


@pytest.fixture(scope="module")
def unet(tpugraphs):
    return files_of(tpugraphs / "official", SEARCHED, "train")[0]


def scores_of(scorer, path, frequency=False, trust=1):
    graph, configs = read_npz(path)
    encoded = scorer.network.encoder(graph, frequency)
    return scorer.score(perturbed(scorer.network), Trust(trust), encoded, configs.values)


def test_real_files_have_few_groups_and_only_searches_show_a_search(tpugraphs):
    found = {}
    for path in tpugraphs.glob("official/npz/layout/*/*/test/*.npz"):
        groups = Groups(read_npz(path)[0])
        found[path.parts[-4:-2]] = np.sum(groups.sizes > 1), shows_a_search(groups)
    assert found["nlp", "default"] == (25, True) and found["nlp", "random"] == (14, False)
    assert found["xla", "default"][1] and not found["xla", "random"][1]


def test_the_table_gives_the_scores_that_training_sees(scorer, demo):
    path = files_of(demo, SEARCHED, "train")[0]
    graph, configs = read_npz(path)
    block, _ = scorer.network.encoder(graph, True).block(configs.values, len(configs.values))
    padded = buckets.pad(block, buckets.sizes_of(block) + 3)
    trained = jax.jit(scorer.network.scores)(perturbed(scorer.network), padded)
    assert np.ptp(trained) > 0.1
    np.testing.assert_allclose(scores_of(scorer, path, frequency=True), trained, atol=1e-4)


def test_the_ops_read_get_the_vectors_of_a_plain_jraph_pass(scorer, unet):
    graph, _ = read_npz(unet)
    module, groups = scorer.network.module(perturbed(scorer.network)), Groups(graph)
    arrays = scorer.network.encoder(graph).graph
    ours = jax.jit(lambda: module.context(arrays.context)[arrays.anchors])()
    plain = jax.jit(lambda: plain_context(module.context, encoder._without_hubs(graph), SETTINGS))()
    np.testing.assert_allclose(ours, plain[groups.tensors[encoder._ops_to_read(groups)]], atol=1e-4)


@pytest.mark.parametrize("frequency", [False, True])
def test_scores_do_not_depend_on_the_order_of_rows_or_on_runtimes(
    scorer, unet, tmp_path, frequency
):
    order = np.random.default_rng(0).permutation(1159)
    changes = {"node_config_feat": lambda x: x[order], "config_runtime": np.zeros_like}
    shuffled = rewrite(unet, tmp_path / "shuffled.npz", **changes)
    before, after = (scores_of(scorer, path, frequency, 0.5) for path in (unet, shuffled))
    np.testing.assert_allclose(after, before[order], atol=1e-5)


def test_graph_only_scores_ignore_how_often_rows_occur(scorer, unet, tmp_path):
    rows = np.r_[np.arange(1159), np.full(500, 7)]
    changes = dict.fromkeys(["node_config_feat", "config_runtime"], lambda x: x[rows])
    skewed = rewrite(unet, tmp_path / "skewed.npz", **changes)
    for frequency in (False, True):
        before, after = (scores_of(scorer, path, frequency)[:1159] for path in (unet, skewed))
        assert np.allclose(before, after, atol=1e-5) != frequency


def test_a_graph_with_no_ties_is_ranked_like_the_same_graph_with_them(scorer, unet):
    graph, configs = read_npz(unet)
    tied, untied = (
        scorer.score(perturbed(scorer.network), Trust(0), scorer.network.encoder(g), configs.values)
        for g in (graph, replace(graph, groups=None))
    )
    assert kendalltau(tied, untied).statistic > 0.8


def test_trust_moves_costs_from_the_priors_to_the_networks(scorer, unet):
    encoded, params = scorer.network.encoder(read_npz(unet)[0]), perturbed(scorer.network)
    prior, little, known = (
        scorer.table(params, trust, encoded).costs
        for trust in (Trust(0), Trust(0.01), Trust(0, {encoded.program}))
    )
    assert np.array_equal(known, scorer.table(params, Trust(1), encoded).costs)
    assert np.sum(little == 0) == np.sum(prior == 0) > np.sum(known == 0)


def test_a_convolution_pays_for_a_small_batch_in_its_outputs_lanes(tpugraphs):
    graph, _ = read_npz(tpugraphs / "programs/npz/layout/xla/default/train/resnet50.8x8.fp16.npz")
    groups = Groups(graph)
    largest = np.bincount(groups.of_op).argmax()
    options = np.flatnonzero(groups.owners == largest)
    node = graph.options.nodes[groups.leaders[largest]]
    lanes = graph.options.layouts[groups.leading_options[options], 0]
    batch_first = lanes == graph.features[node, schema.CONV_BATCH_AXIS[0]]
    flips = slots_of(groups).binds_and_flips[options]
    assert np.array_equal(flips[:, 0] > 0.5, batch_first) and not flips[:, 1:].any()
