import re
from contextlib import suppress

import jax
import numpy as np
import pytest
from flax import nnx

from runkit.distributed import hosts
from runkit.distributed.devices import DATA_AXIS, data_mesh
from runkit.training.step import Schedule, data_parallel, device_step, initial_state
from tests.helpers import files_of
from tests.tpu_perf.research.tile_model import TileModel
from tpu_perf.api import LoopSettings, ModelSettings, train_module
from tpu_perf.data.collection import kind_of
from tpu_perf.data.prepared import prepare
from tpu_perf.jobs.scorer import Scorer
from tpu_perf.jobs.training.batches import Batches
from tpu_perf.jobs.training.objective import batch_loss
from tpu_perf.model import buckets
from tpu_perf.model.network import Network, trainable
from tpu_perf.research import modules

LAYOUT, TILE = "layout:xla:random", "tile:xla"


def batches_of(demo, collection, network, length=32):
    graphs, _ = prepare(collection, "train", files_of(demo, collection, "train"))
    return Batches(graphs, network, size=4, length=length, reuse=1, seed=0)


def step_and_arguments(loss, params, batch):
    state = jax.device_get(initial_state(params, LoopSettings()))
    return device_step(loss, LoopSettings()), (state, batch, Schedule(np.float32(0.5)))


def lowered(function, *arguments):
    """The program for a TPU. An op that a TPU or a GPU lacks is an error."""
    jax.export.export(function, platforms=["cuda"])(*arguments)
    return jax.export.export(function, platforms=["tpu"])(*arguments).mlir_module()


def lowered_step(loss, params, batch):
    step, arguments = step_and_arguments(loss, params, batch)
    return lowered(data_parallel(step, data_mesh()), *arguments)


@pytest.mark.parametrize(
    ("collection", "loss", "model"),
    [
        (LAYOUT, "listmle", ModelSettings(network="groups", width=24)),
        (LAYOUT, "hinge", ModelSettings(width=24, context_rounds=0, hops=1, readout="pooled")),
        (LAYOUT, "mse", ModelSettings(width=24, context_rounds=0)),
        (TILE, "mse", ModelSettings(width=24, context_rounds=1, hidden_dtype="bfloat16")),
    ],
)
def test_steps_lower_for_accelerators_in_whole_batches_with_a_float32_head(
    demo, collection, loss, model, monkeypatch
):
    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    network = Network(kind_of(collection), model)
    params, batch = network.initial_params, batches_of(demo, collection, network)(0)
    training = lowered_step(batch_loss(network, loss), trainable(params), batch)
    assert re.search(r"dot_general.*: \(tensor<4x\d+x\d+xb?f(32|16)>", training)
    block = jax.tree.map(lambda x: x[0], batch.block)
    if network.is_grouped:
        text = lowered(Scorer(network)._costs, params, block.graph)
    else:
        text = lowered(Scorer(network)._scores, params, block)

    *earlier, hidden, head, output = re.findall(r"stablehlo.dot_general.*", text)
    for matmul in (head, output):
        assert "precision = [HIGHEST, HIGHEST]" in matmul
    assert "bf16" not in text[text.index(head) :]
    assert ("HIGHEST" in hidden) == (model.readout == "pooled" or network.is_grouped)
    assert not any("HIGHEST" in matmul for matmul in earlier)


def test_the_steps_of_a_users_module_lower_for_accelerators(demo, tmp_path, monkeypatch):
    def keep_task(task, *_):
        tasks.append(task)
        raise KeyboardInterrupt

    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    monkeypatch.setattr(modules, "fit", keep_task)
    tasks, model = [], TileModel()
    with suppress(KeyboardInterrupt):
        train_module(model, TILE, demo, tmp_path)
    (task,) = tasks
    assert "dot_general" in lowered_step(task.loss, task.params, task.batch(0))
    model.eval()
    scores = jax.jit(lambda batch: modules._checked_scores(nnx.clone(model), batch))
    assert "dot_general" in lowered(scores, jax.tree.map(lambda x: x[0], task.batch(0)[0]))


def test_the_per_node_loss_is_the_same_on_both_back_ends(demo, monkeypatch):
    network = Network("layout", ModelSettings(width=8, context_rounds=0, hops=1))
    arguments = trainable(network.initial_params), batches_of(demo, LAYOUT, network)(0)
    losses = []
    for name in ("cpu", "accelerator"):
        monkeypatch.setenv("RUNKIT_BACKEND", name)
        losses.append(float(jax.jit(batch_loss(network, "mse"))(*arguments)))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("hops", [0, 1])
def test_hosts_agree_on_shapes_unasked_when_one_share_outgrows_its_bucket(demo, monkeypatch, hops):
    def without_headroom(samples, _):
        return [np.max(samples, axis=0)]

    monkeypatch.setattr(buckets, "plan", without_headroom)
    monkeypatch.delattr(hosts, "gather")
    network, by_host = Network("layout", ModelSettings(context_rounds=0, hops=hops)), []
    for share in (slice(0, 4), slice(0, 2), slice(2, 4)):
        monkeypatch.setattr(hosts, "share", lambda _, share=share: share)
        by_host.append(batches_of(demo, LAYOUT, network, length=4))
    outgrown = 0
    for step in range(12):
        whole, *shares = (batches(step) for batches in by_host)
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *shares)
        jax.tree.map(np.testing.assert_array_equal, joined, whole)
        sizes = buckets.sizes_of(jax.tree.map(lambda x: x[0], whole.block))
        outgrown += (sizes > by_host[0].shapes[0]).any()
    assert bool(outgrown) == bool(hops)


def test_the_step_runs_unchanged_under_pmap(demo):
    network = Network("tile", ModelSettings(width=8, context_rounds=0))
    params, batch = trainable(network.initial_params), batches_of(demo, TILE, network)(0)
    step, arguments = step_and_arguments(batch_loss(network, "listmle"), params, batch)
    stacked = jax.tree.map(lambda x: np.asarray(x)[None], arguments)
    by_pmap = jax.pmap(step, axis_name=DATA_AXIS)(*stacked)
    by_shard_map = data_parallel(step, data_mesh())(*arguments)
    for a, b in zip(*map(jax.tree.leaves, (by_pmap, by_shard_map)), strict=True):
        np.testing.assert_allclose(a[0], b, atol=1e-6)
