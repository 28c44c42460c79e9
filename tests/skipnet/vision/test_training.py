from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory
from runkit.training.step import Schedule, accumulating_step, initial_state
from skipnet.vision.api import Model
from skipnet.vision.compression.training import (
    Frozen,
    Objective,
    frames_of,
    no_changes,
    rounding_error,
    train,
)
from skipnet.vision.pruning.cutting import Cut, removed
from skipnet.vision.quantisation.calibration import calibrate
from skipnet.vision.quantisation.widths import uniform_widths
from tests.skipnet.vision.small import SIZE


@pytest.fixture(scope="module")
def student(resnet, colour_images):
    model = Model(removed(resnet.network, Cut({}, ("stage1.1",))), resnet.card)
    return replace(model, quantisation=calibrate(model, colour_images, uniform_widths(model, 4), 8))


def test_distillation_under_quantisation_nears_the_teacher_and_the_grid(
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
        RunDirectory(tmp_path, {}),
        {"head"},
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


def test_the_joint_step_lowers_for_eight_tpus(resnet, student, colour_images):
    mesh, loop = AbstractMesh((8,), ("data",), axis_types=(AxisType.Auto,)), LoopSettings()
    step = accumulating_step(Objective(resnet.card.preprocessing, 0.5, 1, 1), loop, mesh)
    frozen = Frozen(
        student.network, frames_of(student, colour_images), student.quantisation, resnet.network
    )
    batch = np.zeros((2, 8, SIZE, SIZE, 3), np.uint8), np.zeros((2, 8), np.int32)
    split = NamedSharding(mesh, PartitionSpec(None, "data"))
    batch = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split) for x in batch)
    state = initial_state(no_changes(student.network), loop)
    exported = jax.export.export(step, platforms=["tpu"])(frozen, state, batch, Schedule())
    assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)
