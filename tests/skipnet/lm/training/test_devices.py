import numpy as np
import pytest
import transformers

from skipnet.lm.api import TrainedRun, TrainSettings
from skipnet.lm.training.footprint import training_footprint
from tests.helpers import command


def test_the_qlora_step_of_llama_2_7b_lowers_for_eight_tpus(tmp_path):
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained(tmp_path)
    footprint = training_footprint(tmp_path, TrainSettings(tuning="qlora", rematerialise=True), 8)
    assert (footprint.exported.platforms, footprint.exported.nr_devices) == (("tpu",), 8)
    blocks, tables, adapters = 6.476 * 4.25 / 8, 0.262 * 2, footprint.state / 4
    assert footprint.frozen == pytest.approx((blocks + tables) / 8 + adapters, rel=0.03)


def test_four_devices_give_the_update_that_one_gives(tiny_folder, toy_data, tmp_path):
    flags = "--model", tiny_folder, "--data", toy_data, "--template", "{text}:", "--answer", "label"
    flags += "--tuning", "qlora", "--train-precision", "float32", "--stages", "dense"
    flags += "--row-tokens", 32, "--batch-tokens", 128, "--epochs", 0.1, "--held-out", 8
    updates = []
    for devices in "14":
        done = command(
            "skipnet",
            "lm",
            "train",
            *flags,
            "--out",
            tmp_path / devices,
            JAX_NUM_CPU_DEVICES=devices,
        )
        assert f"on {devices} cpu" in done.stderr
        assert "chosen: dense" in done.stdout
        updates.append(TrainedRun.open(tmp_path / devices).tuned("dense")["block.qkv.up"])
    assert np.linalg.norm(updates[0] - updates[1]) < 0.01 * np.linalg.norm(updates[0])
