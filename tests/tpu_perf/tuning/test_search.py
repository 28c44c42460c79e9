import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from runkit.errors import UserError
from tests.helpers import SMALL, command, files_of, quick_train, rewrite
from tpu_perf.api import explain, predict, read_npz, search
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.tuning import elimination
from tpu_perf.tuning.search import best_choice

COLLECTION = "layout:xla:random"


def random_problem(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 8)
    pairs = [pair for pair in itertools.combinations(range(8), 2) if rng.random() < 0.5]
    factors = [(s, rng.random(sizes[list(s)])) for s in [*pairs, *pairs[:2], (0,), (5,)]]
    every = np.array(list(itertools.product(*map(range, sizes))))
    totals = sum(table[tuple(every[:, list(scope)].T)] for scope, table in factors)
    return factors, sizes, dict(zip(map(tuple, every), totals, strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_elimination_equals_brute_force_and_never_loses_when_bounded(seed, monkeypatch):
    factors, sizes, totals = random_problem(seed)
    best, exact = elimination.minimise(factors, sizes, np.zeros(8, int), 10)
    assert exact
    assert totals[tuple(best)] == pytest.approx(min(totals.values()))
    monkeypatch.setattr(elimination, "LARGEST_TABLE", 4)
    bounded, _ = elimination.minimise(factors, sizes, np.zeros(8, int), 10)
    near = [total for other, total in totals.items() if (bounded != other).sum() <= 1]
    assert totals[tuple(bounded)] == min(near)
    assert (elimination.minimise(factors, sizes, best, 10)[0] == best).all()


@pytest.fixture(scope="module")
def file(demo):
    return files_of(demo, COLLECTION, "valid")[0]


def test_search_equals_brute_force_under_the_model(layout_run, file, tmp_path):
    def few(layouts):
        layouts[:, 5:] = layouts[0, 5:]
        return layouts

    graph, configs = read_npz(rewrite(file, tmp_path / "small.npz", node_config_feat=few))
    every = np.array(list(itertools.product(*map(range, graph.options.sizes))), np.uint8)
    found = search(layout_run["run"], tmp_path / "small.npz")
    assert len(every) > len(configs.values)
    assert found["exact"]
    scores = Ranker.load(layout_run["run"]).score(graph, every)
    assert found["score"] == pytest.approx(scores.min(), abs=1e-5)


def test_the_command_beats_every_row_of_a_real_graph_with_its_own_layouts(
    layout_run, tpugraphs, tmp_path
):
    [path] = tpugraphs.glob("official/npz/layout/nlp/random/test/*.npz")
    found = json.loads(
        command("tpu_perf.search", "--run", layout_run["run"], path, "--json").stdout
    )
    config, listed = np.array(found["config"], np.float32), np.load(path)["node_config_feat"]
    assert (listed == config).all(axis=2).any(axis=0).all()
    longer = rewrite(
        path,
        tmp_path / "a.npz",
        node_config_feat=np.r_[listed, config[None]],
        config_runtime=lambda x: np.r_[x, 0],
    )
    *others, own = predict(layout_run["run"], longer)["scores"]
    assert own == pytest.approx(found["score"], abs=1e-4)
    assert own < min(others) - 1e-3


def test_a_model_with_hops_is_climbed(demo, file, tmp_path):
    run = quick_train(COLLECTION, demo, tmp_path, steps=2, model=replace(SMALL, hops=1))
    ranker, (graph, configs) = Ranker.load(run["run"]), read_npz(file)
    best, exact = best_choice(ranker, graph, configs.values[0], seconds=60)
    assert not exact
    assert ranker.score(graph, best[None])[0] < ranker.score(graph, configs.values).min()
    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace('frequency": false', 'frequency": true'))
    with pytest.raises(UserError, match="candidate-frequency"):
        search(tmp_path, file)


def test_an_explanation_adds_up_and_blames_the_changed_node(layout_run, file, tmp_path):
    arrays = np.load(file)
    layouts = arrays["node_config_feat"]
    node = np.flatnonzero((layouts[0] != layouts[1]).any(axis=1))[1]
    changed = layouts.copy()
    changed[0] = layouts[1]
    changed[0, node] = layouts[0, node]
    path = rewrite(file, tmp_path / "a.npz", node_config_feat=changed)
    found = explain(layout_run["run"], path, 0, 1, tmp_path / "a.png")
    scores = predict(layout_run["run"], path)["scores"]
    assert found["change"] == pytest.approx(np.expm1(scores[0] - scores[1]), abs=1e-5)
    assert sum(term["change"] for term in found["terms"]) == pytest.approx(found["change"])
    assert {term["kind"] for term in found["terms"]} == {"op", "copy"}
    assert all(arrays["node_config_ids"][node] in term["nodes"] for term in found["terms"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
