import jax.numpy as jnp
import jraph
import nbformat
import numpy as np
import pytest
from flax import nnx
from nbclient import NotebookClient

from tests.helpers import ROOT, files_of
from tests.tpu_perf.research.tile_model import TileModel
from tpu_perf.api import (
    LoopSettings,
    UserError,
    evaluate,
    graph_batches,
    predict,
    score_split,
    submit,
    train_module,
)

LAYOUT, TILE = "layout:xla:random", "tile:xla"


@pytest.mark.parametrize("collection", [LAYOUT, TILE])
def test_a_batch_holds_the_files_own_arrays(demo, collection):
    batch = next(graph_batches(collection, demo, graphs=2, configs=8))
    files = [dict(np.load(path)) for path in files_of(demo, collection, "train")]
    graphs = jraph.unbatch_np(jraph.unpad_with_graphs(batch))
    assert len(graphs) == 2
    for graph in graphs:
        sizes = graph.nodes["features"][:, :134]
        (file,) = [f for f in files if np.array_equal(f["node_feat"][:, :134], sizes)]
        assert np.array_equal(np.c_[graph.receivers, graph.senders], file["edge_index"])
        if collection == TILE:
            rows = (file["config_feat"] == graph.globals["tiles"][0, 0]).all(axis=1)
        else:
            config = graph.nodes["layouts"][file["node_config_ids"], 0]
            rows = (file["node_config_feat"] == config).all(axis=(1, 2))
        seconds = np.exp(graph.globals["log_seconds"][0, 0])
        assert seconds == pytest.approx(file["config_runtime"][rows].mean() / 1e9, rel=0.02)


def squared_rank_error(scores, labels):
    return jnp.mean((scores - labels.ranks / 16) ** 2, where=labels.is_config)


def test_a_module_and_loss_of_ones_own_train_load_evaluate_and_submit(demo, tmp_path):
    def trained(model):
        loop = LoopSettings(steps=150, validations=2, learning_rate=0.02)
        return train_module(model, TILE, demo, tmp_path / "run", loss=squared_rank_error, loop=loop)

    model, loaded = TileModel(), TileModel()
    before = evaluate(data=demo, scores=score_split(model, TILE, demo))["kendall_tau"]
    result = trained(model)
    assert result["kendall_tau"] > max(0.3, before + 0.1)
    assert trained(loaded) == result
    np.savez(tmp_path / "valid.npz", **score_split(loaded, TILE, demo))
    after = evaluate(data=demo, scores=tmp_path / "valid.npz")["kendall_tau"]
    assert after == pytest.approx(result["kendall_tau"], abs=1e-3)
    scores = score_split(model, TILE, demo, "test")
    assert submit(data=demo, out=tmp_path / "s.csv", scores=scores)["rows"] == 8
    with pytest.raises(UserError, match="module_and_loss was"):
        trained(TileModel(nnx.tanh))


def test_own_scores_give_a_runs_submission_and_mistakes_are_named(demo, layout_run, tmp_path):
    run, files = layout_run["run"], files_of(demo, LAYOUT, "test")
    scores = {f"{LAYOUT}:{path.stem}": np.array(predict(run, path)["scores"]) for path in files}
    submit(run, demo, tmp_path / "run.csv")
    submit(data=demo, out=tmp_path / "own.csv", scores=scores)
    assert (tmp_path / "run.csv").read_text() == (tmp_path / "own.csv").read_text()
    first, second = scores
    for bad, cause in [
        ({first: scores[first]}, f"no scores for {second}"),
        (scores | {first: scores[first][1:]}, "each of its file's 96 rows"),
        (scores | {first: scores[first] * np.nan}, "finite"),
        ({files[0].stem: scores[first]}, "named for its collection"),
    ]:
        with pytest.raises(UserError, match=cause):
            evaluate(data=demo, split="test", scores=bad)
    with pytest.raises(UserError, match="either --run or --scores"):
        evaluate(run, demo, scores=scores)


@pytest.mark.usefixtures("warm_kernel")
def test_the_notebook_runs(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_PERF_DATA", str(demo))
    monkeypatch.setenv("TPU_PERF_STORE", str(tmp_path))
    monkeypatch.setenv("TPU_PERF_MINUTES", "0.005")
    notebook = nbformat.read(ROOT / "notebooks/own_model.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=ROOT / "notebooks")
    assert len((tmp_path / "own_submission.csv").read_text().splitlines()) == 1 + 2
