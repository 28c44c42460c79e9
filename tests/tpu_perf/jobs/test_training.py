import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kendalltau, rankdata
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import ROOT, SMALL, files_of, quick_train, rewrite
from tpu_perf import results
from tpu_perf.api import (
    LoopSettings,
    ModelSettings,
    TrainSettings,
    UserError,
    analyse,
    evaluate,
    load_recipe,
    predict,
    submit,
    train,
)
from tpu_perf.data.dataset import Dataset
from tpu_perf.jobs.training import run as training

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


def test_a_run_stored_before_a_setting_existed_has_its_default(demo, layout_run, tmp_path):
    run = shutil.copytree(layout_run["run"], tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text())
    settings = manifest["description"]["settings"]
    del settings["reuse"], settings["model"]["layer"], settings["loop"]["weight_decay"]
    (run / "run.json").write_text(json.dumps(manifest))
    assert quick_train(LAYOUT, demo, run, steps=150) == layout_run | {"run": str(run)}
    with pytest.raises(UserError, match="reuse was 4, now 2"):
        quick_train(LAYOUT, demo, run, steps=150, reuse=2)


def test_results_have_the_keys_that_their_types_declare(demo, layout_run, tmp_path):
    run, file = layout_run["run"], files_of(demo, LAYOUT, "valid")[0]
    evaluation, analysis = evaluate(run, demo), analyse(file, run)
    for kind, result in [
        (results.Training, layout_run),
        (results.Evaluation, evaluation),
        (results.GraphMetrics, evaluation["graphs"][0]),
        (results.Prediction, predict(run, file)),
        (results.Submission, submit(run, demo, tmp_path / "s.csv")),
        (results.Analysis, analysis),
        (results.GroupError, analysis["groups"][0]),
    ]:
        assert kind.__required_keys__ <= result.keys() <= kind.__annotations__.keys()


def test_a_run_is_extended_only_when_asked_and_keeps_its_history(demo, layout_run, tmp_path):
    run = shutil.copytree(layout_run["run"], tmp_path / "run")

    def trained(steps, seed=0, **how):
        loop = LoopSettings(steps=steps, validations=2, seed=seed)
        return train(TrainSettings(collection=(LAYOUT,), model=SMALL, loop=loop), demo, run, **how)

    for arguments, extend, cause in [
        ((200,), False, "steps was 150, now 200"),
        ((100,), True, "give a larger total"),
        ((200, 1), True, "seed was 0"),
    ]:
        with pytest.raises(UserError, match=cause):
            trained(*arguments, extend=extend)
    assert trained(200, extend=True) == trained(200)
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in log] == [75, 150, 200]
    points = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("validation/kendall_tau")
    assert [(point.step, point.value) for point in points] == [
        (record["step"], pytest.approx(record["validation"]["kendall_tau"])) for record in log
    ]


def test_trust_is_chosen_on_enough_new_programs_or_else_counted(
    demo, layout_run, tmp_path, monkeypatch
):
    assert layout_run["trust"] == 4 / 32
    monkeypatch.setattr(training, "PROGRAMS_TO_CHOOSE_TRUST", 2)
    monkeypatch.setattr(training, "TRUSTS", (0, 1))
    runs = [quick_train(LAYOUT, demo, tmp_path / str(t), trust=t) for t in (0, 1, None)]
    *fixed, chosen = (run["kaggle_score"] for run in runs)
    assert chosen == pytest.approx(max(fixed), abs=1e-3) != min(fixed)


def test_graphs_with_damaged_labels_do_not_choose_the_weights(demo, tmp_path, capsys):
    data = shutil.copytree(demo / "npz/layout/xla/random", tmp_path / "layout/xla/random")
    sound = quick_train(LAYOUT, tmp_path, tmp_path / "sound")
    source, damaged = files_of(demo, LAYOUT, "train")[0], data / "valid/magenta_dynamic.npz"
    rewrite(source, damaged, config_runtime=lambda x: x[::-1])
    assert (
        len(quick_train(LAYOUT, tmp_path, tmp_path / "run")["graphs"]) == len(sound["graphs"]) + 1
    )
    assert "will not choose the model: magenta_dynamic" in capsys.readouterr().err
    logs = [
        (tmp_path / name / "metrics.jsonl").read_text().splitlines() for name in ("sound", "run")
    ]
    assert json.loads(logs[0][-1])["validation"] == json.loads(logs[1][-1])["validation"]


def test_joint_fine_tuning_starts_from_the_given_run(demo, layout_run, tmp_path):
    both, start = f"{LAYOUT} layout:xla:default", Path(layout_run["run"])
    with pytest.raises(UserError, match="has layer attention, so it cannot start a run with gcn"):
        quick_train(both, demo, tmp_path, model=replace(SMALL, layer="gcn"), init_from=start)
    tuned = quick_train(both, demo, tmp_path, steps=1, model=ModelSettings(), init_from=start)
    searched, uniform = tuned["collections"].values()
    assert searched["kendall_tau"] != searched["graph_only_tau"]
    assert uniform["kendall_tau"] == uniform["graph_only_tau"]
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
    ranks = [(rankdata(predict(run, path)["scores"], "min") - 1) / 96 for run in runs]
    np.testing.assert_allclose(predict(runs, path)["scores"], np.mean(ranks, axis=0))


@pytest.mark.parametrize("collection", [LAYOUT, "tile:xla"])
def test_graphs_with_one_or_two_configs_are_ordinary(demo, tmp_path, collection):
    source = files_of(demo, collection, "train")[0]
    keys = {key for key in np.load(source) if key.startswith("config") or key == "node_config_feat"}
    for split in ("train", "valid"):
        for name, rows in {"one": [0], "repeated": [0, 0, 0], "two": [0, 1]}.items():
            path = tmp_path.joinpath("npz", *collection.split(":"), split, f"{name}.npz")
            rewrite(source, path, **dict.fromkeys(keys, lambda x, rows=rows: x[rows]))
    one, repeated, two = quick_train(collection, tmp_path, tmp_path / "run")["graphs"]
    assert (one["kendall_tau"], repeated["kendall_tau"], abs(two["kendall_tau"])) == (None, None, 1)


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


def test_alexnet_reaches_its_noise_ceiling(tpugraphs, tmp_path):
    result = quick_train(LAYOUT, tpugraphs / "alexnet", tmp_path, steps=600, graphs_per_step=1)
    assert result["distinct_tau"] >= 0.84
    assert result["kendall_tau"] >= 0.77


def test_mse_predicts_alexnets_runtimes_in_seconds(tpugraphs, tmp_path):
    quick_train(LAYOUT, tpugraphs / "alexnet", tmp_path, steps=1500, loss="mse", graphs_per_step=1)
    (path,) = files_of(tpugraphs / "alexnet", LAYOUT, "valid")
    predicted = np.array(predict(tmp_path, path)["runtime_seconds"])
    assert np.mean(abs(predicted * 1e9 / np.load(path)["config_runtime"] - 1)) <= 0.01
