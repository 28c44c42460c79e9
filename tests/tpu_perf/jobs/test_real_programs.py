"""Four real programs train a run, and the fifth is never seen."""

import json

import numpy as np
import pytest
from scipy.stats import kendalltau

from tests.helpers import command, files_of, quick_train, rewrite
from tpu_perf.api import ActiveRanker, UserError, analyse, evaluate, predict, read_npz, replay
from tpu_perf.distinct import distinct, mean_by_id

COLLECTION = "layout:xla:default"
pytestmark = pytest.mark.xdist_group("real_programs")


@pytest.fixture(scope="module")
def unseen(tpugraphs):
    return files_of(tpugraphs / "programs", COLLECTION, "train")[-1]


@pytest.fixture(scope="module")
def run(tpugraphs, tmp_path_factory):
    (folder := (data := tmp_path_factory.mktemp("real")) / "layout/xla/default/train").mkdir(
        parents=True
    )
    *others, _ = files_of(tpugraphs / "programs", COLLECTION, "train")
    for path in others + files_of(tpugraphs / "official", COLLECTION, "train"):
        (folder / path.name).symlink_to(path)
    return quick_train(COLLECTION, data, data / "run", steps=60, configs_per_graph=128)["run"]


def test_an_unseen_program_is_ranked_and_the_two_modes_are_reported_apart(run, unseen, tmp_path):
    rewrite(unseen, tmp_path / "layout/xla/default/valid" / unseen.name)
    result, runtimes = evaluate(run, tmp_path), np.load(unseen)["config_runtime"]
    assert result["distinct_tau"] > 0.55 > result["graph_only_distinct_tau"] > 0.3
    for graph_only, key in ((False, "kendall_tau"), (True, "graph_only_tau")):
        found = predict(run, unseen, graph_only)
        assert found["used_frequency"] != graph_only
        assert result[key] == pytest.approx(kendalltau(found["scores"], runtimes).statistic)


def test_replay_gains_from_the_runtimes_that_it_names_and_reads_no_other(run, unseen, tmp_path):
    flags = "--run", run, unseen, "--measurements", 60, "--json"
    found = json.loads(command("tpu_perf.replay", *flags).stdout)
    rows, runtimes = found["measured_rows"], np.load(unseen)["config_runtime"]
    assert len(set(rows)) == 60
    assert found["kendall_tau"] == pytest.approx(kendalltau(found["scores"], runtimes).statistic)
    assert found["distinct_tau"] > max(0.65, replay(run, unseen, 0)["distinct_tau"])
    assert np.mean(abs(found["scores"] - runtimes / 1e9) < 3 * np.array(found["uncertainty"])) > 0.8

    scrambled = np.random.default_rng(0).permutation(runtimes)
    scrambled[rows] = runtimes[rows]
    again = replay(run, rewrite(unseen, tmp_path / "a.npz", config_runtime=scrambled), 60)
    assert again["measured_rows"] == rows
    np.testing.assert_allclose(again["scores"], found["scores"], rtol=1e-6)


def test_ask_and_tell_take_any_unit_and_failures_and_run_out_of_rows(run, unseen, tmp_path):
    runtimes, few = np.load(unseen)["config_runtime"][:30], lambda x: x[:30]
    unlabelled = np.zeros(30, int)
    path = rewrite(unseen, tmp_path / "a.npz", node_config_feat=few, config_runtime=unlabelled)
    rankers, estimates = [ActiveRanker(run, path) for _ in range(2)], []
    for ranker, unit in zip(rankers, (1, 1e-6), strict=True):
        failed, *rows = ranker.ask(6)
        ranker.tell(rows, runtimes[rows] * unit)
        ranker.tell([failed], [np.inf])
        estimates.append(ranker.estimate().scores / unit)
        assert estimates[-1][failed] == np.inf and np.allclose(estimates[-1][rows], runtimes[rows])
    np.testing.assert_allclose(*estimates, rtol=1e-6)
    rest = ranker.ask(100)
    assert len(rest) + 6 == len(np.unique(read_npz(path)[1].values, axis=0))
    ranker.tell(rest, runtimes[rest] * unit)
    assert ranker.ask() == []
    for rows, times in (([30], [1]), ([-1], [1]), ([0], [0]), ([0], [np.nan]), ([0, 1], [1])):
        with pytest.raises(UserError):
            ranker.tell(rows, times)
    with pytest.raises(UserError, match="0 to 2,048 measurements"):
        replay(run, unseen, 10**6)


def test_analysis_blames_the_group_whose_cost_was_spoiled(run, unseen, tmp_path):
    graph, configs = read_npz(unseen)
    ids = distinct(configs.values).ids
    spoiled = mean_by_id(configs.seconds, ids)[ids] * (1 + 5 * (configs.values[:, 0] == 1))
    found = analyse(unseen, scores={f"{COLLECTION}:{graph.name}": spoiled})
    worst = found["groups"][0]
    assert graph.options.nodes[0] in worst["nodes"] and worst["bias"] > 0.1
    assert worst["share"] > 0.9
    printed = command("tpu_perf.analyse", unseen, "--run", run, "--out", tmp_path / "a.png").stdout
    assert "convolution" in printed and (tmp_path / "a.png").exists()
