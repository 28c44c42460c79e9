import re

import jax
import numpy as np
import pytest

from runkit.distributed.devices import DATA_AXIS, data_mesh
from runkit.training.step import Schedule, data_parallel, device_step, initial_state
from tests.helpers import files_of
from tpu_perf.api import LoopSettings, ModelSettings
from tpu_perf.data.collection import kind_of
from tpu_perf.data.prepared import prepare
from tpu_perf.jobs.training.batches import Batches
from tpu_perf.jobs.training.objective import batch_loss
from tpu_perf.model.network import Network, trainable


def step_and_arguments(demo, collection, model, loss="listmle"):
    network = Network(kind_of(collection), model)
    graphs, _ = prepare(collection, "train", files_of(demo, collection, "train"))
    batch = Batches(graphs, network, size=4, length=32, reuse=1, seed=0)(0)
    state = initial_state(trainable(network.initial_params), LoopSettings())
    step = device_step(batch_loss(network, loss), LoopSettings())
    return network, step, (jax.device_get(state), batch, Schedule(np.float32(0.5)))


@pytest.mark.parametrize(
    ("collection", "loss", "model"),
    [
        ("layout:xla:random", "listmle", ModelSettings(network="groups", width=24)),
        ("layout:xla:random", "hinge", ModelSettings(width=24, hops=1, readout="pooled")),
        ("tile:xla", "mse", ModelSettings(width=24, hidden_dtype="bfloat16")),
    ],
)
def test_steps_lower_for_tpu_with_the_head_in_full_float32(demo, collection, loss, model):
    network, step, arguments = step_and_arguments(demo, collection, model, loss)
    training = jax.export.export(data_parallel(step, data_mesh()), platforms=["tpu"])(*arguments)
    block = jax.tree.map(lambda x: x[0], arguments[1].block)
    scoring = jax.export.export(jax.jit(network.scores), platforms=["tpu"])(
        network.initial_params, block
    )
    assert training.platforms == scoring.platforms == ("tpu",)

    text = scoring.mlir_module()
    *earlier, hidden, head, output = re.findall(r"stablehlo.dot_general.*", text)
    for matmul in (head, output):
        assert "precision = [HIGHEST, HIGHEST]" in matmul
    assert "bf16" not in text[text.index(head) :]
    assert ("HIGHEST" in hidden) == (model.readout == "pooled" or network.is_grouped)
    assert not any("HIGHEST" in matmul for matmul in earlier)


def test_the_step_runs_unchanged_under_pmap(demo):
    _, step, arguments = step_and_arguments(
        demo, "tile:xla", ModelSettings(width=8, context_rounds=0)
    )
    stacked = jax.tree.map(lambda x: np.asarray(x)[None], arguments)
    by_pmap = jax.pmap(step, axis_name=DATA_AXIS)(*stacked)
    by_shard_map = data_parallel(step, data_mesh())(*arguments)
    for a, b in zip(*map(jax.tree.leaves, (by_pmap, by_shard_map)), strict=True):
        np.testing.assert_allclose(a[0], b, atol=1e-6)
