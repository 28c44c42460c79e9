import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kendalltau

from tests.helpers import ROOT, SMALL, files_of, quick_train, rewrite
from tpu_perf.api import TrainSettings, UserError, evaluate, load_recipe, predict
from tpu_perf.data.dataset import Dataset

LAYOUT = "layout:xla:random"


def test_both_kinds_learn_to_rank_unseen_graphs(layout_run, tile_run):
    assert layout_run["kendall_tau"] > 0.3
    assert tile_run["kendall_tau"] > 0.6
    assert layout_run["simulated"] and tile_run["simulated"]


def test_train_evaluate_and_predict_agree_after_the_run_is_moved(demo, layout_run, tmp_path):
    moved = shutil.copytree(
        layout_run["run"], tmp_path / "moved", ignore=lambda *_: ["checkpoints"]
    )
    result = evaluate(moved, demo)
    assert result["kendall_tau"] == pytest.approx(layout_run["kendall_tau"], abs=1e-3)
    for path, graph in zip(files_of(demo, LAYOUT, "valid"), result["graphs"], strict=True):
        tau = kendalltau(predict(moved, path)["scores"], np.load(path)["config_runtime"])
        assert graph["kendall_tau"] == pytest.approx(tau.statistic)


def test_a_finished_run_is_kept(demo, layout_run):
    assert quick_train(LAYOUT, demo, layout_run["run"], steps=150) == layout_run
    with pytest.raises(UserError, match="seed was 0, now 1"):
        quick_train(LAYOUT, demo, layout_run["run"], steps=150, seed=1)


def test_joint_fine_tuning_starts_from_the_given_run(demo, layout_run, tmp_path):
    both = f"{LAYOUT} layout:xla:default"
    other_model = replace(SMALL, width=99)
    tuned = quick_train(
        both, demo, tmp_path, steps=1, model=other_model, init_from=Path(layout_run["run"])
    )
    assert set(tuned["collections"]) == set(both.split())
    tau = tuned["collections"][LAYOUT]["kendall_tau"]
    assert tau == pytest.approx(layout_run["kendall_tau"], abs=0.05)


def test_folds_score_only_programs_that_they_held_out(demo, tmp_path):
    trained = quick_train("tile:xla", demo, tmp_path, folds=2)
    held_out = [{graph["name"]: graph["opa"] for graph in f["graphs"]} for f in trained["folds"]]
    first, second = ({name.rpartition("_")[0] for name in fold} for fold in held_out)
    assert len(first) == len(second) == 3 and not first & second
    for graph in evaluate(tmp_path, demo, "train")["graphs"]:
        assert graph["opa"] == pytest.approx((held_out[0] | held_out[1])[graph["name"]], abs=0.01)


def test_data_with_no_valid_split_holds_programs_out(demo, tmp_path, capsys):
    folder = tmp_path / "npz/layout/xla/random/train"
    shutil.copytree(files_of(demo, LAYOUT, "train")[0].parent, folder)
    (graph,) = quick_train(LAYOUT, tmp_path, tmp_path / "run")["graphs"]
    assert f"held out of train: {graph['name']}" in capsys.readouterr().err
    dataset = Dataset.load([LAYOUT], tmp_path).with_validation()
    assert len(dataset.train) == 3 and graph["name"] not in {g.entry.name for g in dataset.train}
    for path in sorted(folder.iterdir())[1:]:
        path.unlink()
    with pytest.raises(UserError, match="only one program"):
        quick_train(LAYOUT, tmp_path, tmp_path / "other")


def test_an_ensemble_averages_ranks(demo, layout_run, tmp_path):
    runs = [layout_run["run"], quick_train(LAYOUT, demo, tmp_path, seed=1, loss="hinge")["run"]]
    path = files_of(demo, LAYOUT, "test")[0]
    ranks = [np.argsort(predict(run, path)["ranking"]) / 96 for run in runs]
    np.testing.assert_allclose(predict(runs, path)["scores"], np.mean(ranks, axis=0), atol=0.011)


@pytest.mark.parametrize("collection", [LAYOUT, "tile:xla"])
def test_graphs_with_one_or_two_configs_are_ordinary(demo, tmp_path, collection):
    source = files_of(demo, collection, "train")[0]
    keys = {key for key in np.load(source) if key.startswith("config") or key == "node_config_feat"}
    for split in ("train", "valid"):
        for name, rows in {"one": [0], "repeated": [0, 0, 0], "two": [0, 1]}.items():
            path = tmp_path.joinpath("npz", *collection.split(":"), split, f"{name}.npz")
            rewrite(source, path, **dict.fromkeys(keys, lambda x, rows=rows: x[rows]))
    result = quick_train(collection, tmp_path, tmp_path / "run", steps=60)
    assert [graph["kendall_tau"] for graph in result["graphs"]] == [None, None, 1]


def test_the_wrong_kind_of_data_is_named(demo, layout_run, tile_run):
    with pytest.raises(UserError, match=r"npz: holds layout data"):
        predict(tile_run["run"], files_of(demo, LAYOUT, "test")[0])
    with pytest.raises(UserError, match="cannot join"):
        evaluate([tile_run["run"], layout_run["run"]], demo)


def test_the_papers_recipe_trains(demo, tmp_path):
    recipe = load_recipe(TrainSettings, ROOT / "configs/paper_layout.toml")
    model = replace(recipe.model, width=16)
    assert (
        quick_train(LAYOUT, demo, tmp_path, model=model, configs_per_graph=32, steps=150)["opa"]
        > 0.5
    )


@pytest.mark.parametrize("hidden_dtype", ["float32", "bfloat16"])
def test_alexnet_reaches_its_noise_ceiling(tpugraphs, tmp_path, hidden_dtype):
    model = replace(TrainSettings().model, hidden_dtype=hidden_dtype)
    result = quick_train(LAYOUT, tpugraphs / "alexnet", tmp_path, model=model, steps=1000)
    assert result["distinct_tau"] >= 0.84
    assert result["kendall_tau"] >= 0.77


def test_mse_predicts_alexnets_runtimes_in_seconds(tpugraphs, tmp_path):
    quick_train(LAYOUT, tpugraphs / "alexnet", tmp_path, steps=1500, loss="mse")
    (path,) = files_of(tpugraphs / "alexnet", LAYOUT, "valid")
    predicted = np.array(predict(tmp_path, path)["runtime_seconds"])
    assert np.mean(abs(predicted * 1e9 / np.load(path)["config_runtime"] - 1)) <= 0.01
