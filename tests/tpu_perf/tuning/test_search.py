import itertools
import json

import numpy as np
import pytest

from runkit.errors import UserError
from tests.helpers import command, files_of, quick_train, rewrite
from tpu_perf.api import (
    apply_layouts,
    explain,
    featurize,
    predict,
    read_npz,
    replay,
    search,
    write_npz,
)
from tpu_perf.explain import describe
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.tuning.results import Explanation, ReplayResult, Term

pytestmark = pytest.mark.usefixtures("float32_matmuls")
COLLECTION = "layout:xla:random"


def test_search_equals_brute_force_under_the_model(layout_run, demo, tmp_path):
    def few(layouts):
        layouts[:, 4:] = layouts[0, 4:]
        return layouts[:12]

    source = files_of(demo, COLLECTION, "train")[1]
    path = rewrite(
        source, tmp_path / "a.npz", node_config_feat=few, config_runtime=lambda x: x[:12]
    )
    groups = Groups(graph := read_npz(path)[0])
    every = np.array(list(itertools.product(*map(range, groups.sizes))), np.uint8)[:, groups.of_op]
    found = search(layout_run["run"], path)
    assert len(every) > 12 and found["exact"]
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
    assert own <= min(others)


@pytest.mark.parametrize("mse", [False, True])
def test_an_explanation_adds_up_and_is_a_runtime_only_if_trained_on_them(
    layout_run, demo, tmp_path, mse
):
    run = (quick_train(COLLECTION, demo, tmp_path, loss="mse") if mse else layout_run)["run"]
    path = files_of(demo, COLLECTION, "train")[0]
    found, scores = explain(run, path, 0, 1), predict(run, path)["scores"]
    assert found["change"] == pytest.approx(np.expm1(scores[0] - scores[1]), abs=1e-5)
    assert sum(term["change"] for term in found["terms"]) == pytest.approx(found["change"])
    layouts, nodes = (np.load(path)[key] for key in ("node_config_feat", "node_config_ids"))
    blamed = sorted(node for term in found["terms"] for node in term["nodes"])
    assert blamed == nodes[(layouts[0] != layouts[1]).any(axis=1)].tolist()
    assert ("of runtime" in describe(found)) == found["is_runtime"] == mse
    assert found.keys() == Explanation.__required_keys__
    assert found["terms"][0].keys() == Term.__required_keys__


def test_a_replay_has_the_keys_of_its_type(layout_run, demo):
    found = replay(layout_run["run"], files_of(demo, COLLECTION, "train")[0], measurements=2)
    assert found.keys() == ReplayResult.__required_keys__


def two_products(x, y):
    z = x @ y
    return z.T @ z


def test_a_functions_ops_are_explained_by_line_and_take_what_search_finds(layout_run, tmp_path):
    x = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)
    write_npz(path := tmp_path / "own.npz", arrays := featurize(two_products, x, x))
    row = int((arrays["node_config_feat"] >= 0).any(2).all(1).argmax())
    found, first = explain(layout_run["run"], path, row, 0), two_products.__code__.co_firstlineno
    lines = dict(zip(arrays["node_config_ids"].tolist(), (first + 1, first + 2), strict=True))
    for term in found["terms"]:
        [node], [line] = term["nodes"], term["lines"]
        assert line.startswith(f"test_search.py:{lines[node]}:")
    assert "(two_products)" in describe(found)

    best = search(layout_run["run"], path)
    listed = best | {"config": arrays["node_config_feat"][row].astype(int).tolist()}
    for own in (best, listed):
        function = apply_layouts(own, two_products, x, x)
        ports = (np.reshape(own["config"], (-1, 6))[:, 0] >= 0).sum()
        assert function.lower(x, x).as_text().count("@LayoutConstraint") == ports
        np.testing.assert_allclose(function(x, x), two_products(x, x), atol=1e-3)
    with pytest.raises(UserError, match="for another program"):
        apply_layouts(best, lambda x, y: x @ y, x, x)
