from dataclasses import replace

import jax
import numpy as np
import pytest
import scipy.ndimage
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory
from runkit.training.step import Schedule, accumulating_step, initial_state
from skipnet.vision.api import CompressSettings, Model
from skipnet.vision.compression.training import (
    Objective,
    preconditioners,
    rounding_error,
    train,
)
from skipnet.vision.model.graph import Node
from skipnet.vision.model.operators import max_pool
from skipnet.vision.pruning.planning import PruningPlan, pruned
from skipnet.vision.quantisation.calibration import calibrate
from skipnet.vision.quantisation.widths import uniform_widths
from tests.skipnet.vision.small import SIZE


@pytest.fixture(scope="module")
def student(resnet, colour_images):
    model = Model(pruned(resnet.network, PruningPlan({}, ("stage1.1.conv3",))), resnet.card)
    return replace(model, quantisation=calibrate(model, colour_images, uniform_widths(model, 4), 8))


def test_distillation_under_quantisation_nears_the_teacher_and_the_integers(
    resnet, student, colour_images, tmp_path
):
    objective = Objective(resnet.card.preprocessing, labels=0, rounding=30)
    loop = LoopSettings(steps=60, learning_rate=2e-2, weight_decay=0)
    trained = train(
        student,
        resnet.network,
        colour_images,
        objective,
        loop,
        8,
        {"head"},
        RunDirectory(tmp_path, {}),
    )
    before, after = (
        (m.logits(colour_images) - resnet.logits(colour_images)).var(1).mean()
        for m in (student, trained)
    )
    assert after < before / 4
    before, after = (jax.jit(rounding_error)(m.network, m.quantisation) for m in (student, trained))
    assert after < 0.8 * before
    unchanged = {
        name
        for name, (w, _) in trained.network.arrays.items()
        if (w == student.network.arrays[name][0]).all()
    }
    assert unchanged == {"stem", "head"}


def test_on_accelerators_the_joint_step_takes_a_whole_batch_in_bfloat16(
    resnet, student, colour_images, tmp_path, monkeypatch
):
    def stop(task, *_):
        raise InterruptedError(task)

    units, loop = preconditioners(student, colour_images.sample(8, 0)), LoopSettings()
    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    monkeypatch.setattr("skipnet.vision.compression.training.preconditioners", lambda *_: units)
    monkeypatch.setattr("skipnet.vision.compression.training.fit", stop)
    objective, size = Objective(resnet.card.preprocessing, 0.5, 1, 1), CompressSettings.batch_size
    directory = RunDirectory(tmp_path, {})
    with pytest.raises(InterruptedError) as stopped:
        train(student, resnet.network, colour_images, objective, loop, size, (), directory)
    (task,) = stopped.value.args
    batch = task.batch(0)
    assert batch[0].shape == (1, size, SIZE, SIZE, 3)

    mesh = AbstractMesh((8,), ("data",), axis_types=(AxisType.Auto,))
    split = NamedSharding(mesh, PartitionSpec(None, "data"))
    batch = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split) for x in batch)
    export = jax.export.export(accumulating_step(task.loss, loop, mesh), platforms=["tpu", "cuda"])
    state = initial_state(task.params, loop)
    exported = export(*jax.device_get((task.frozen, state)), batch, Schedule())
    lines = [x for x in exported.mlir_module().splitlines() if "stablehlo.convolution" in x]
    assert exported.nr_devices == 8 and len(lines) > 3 * len(student.network.arrays)
    assert all("xbf16>) -> " in line for line in lines)


@pytest.mark.parametrize(("name", "sizes"), [("cpu", [8, 8, 8]), ("accelerator", [24])])
def test_calibration_takes_the_back_ends_batches(resnet, colour_images, monkeypatch, name, sizes):
    monkeypatch.setenv("RUNKIT_BACKEND", name)
    assert list(map(len, resnet.padded_batches(colour_images.sample(20, 0)))) == sizes


@pytest.mark.parametrize(("dtype", "lowest"), [(np.int8, -128), (jax.numpy.bfloat16, 0)])
def test_on_accelerators_pooling_is_native(monkeypatch, dtype, lowest):
    x = np.random.default_rng(0).integers(lowest, 128, (2, 7, 8, 3)).astype(dtype)
    expected = scipy.ndimage.maximum_filter(np.float32(x), (1, 3, 3, 1))[:, ::2, ::2]
    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    pool = jax.jit(lambda x: max_pool(x, Node("", "", "max_pool", 2)))
    np.testing.assert_array_equal(np.float32(pool(x)), expected)
    assert "reduce_window" in pool.lower(x).as_text()
