import pytest
import transformers

from skipnet.lm.api import TrainSettings
from skipnet.lm.training.footprint import training_footprint


def test_the_qlora_step_of_llama_2_7b_lowers_for_eight_tpus(tmp_path):
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained(tmp_path)
    footprint = training_footprint(tmp_path, TrainSettings(tuning="qlora", rematerialise=True), 8)
    assert (footprint.exported.platforms, footprint.exported.nr_devices) == (("tpu",), 8)
    blocks, tables, adapters = 6.476 * 4.25 / 8, 0.262 * 2, footprint.state / 4
    assert footprint.frozen == pytest.approx((blocks + tables) / 8 + adapters, rel=0.03)


@pytest.mark.parametrize("stage", ["finetune", "adapters", "pretrain", "reinforce"])
def test_the_other_stages_lower_for_tpu(stage, tiny_folder):
    footprint = training_footprint(tiny_folder, TrainSettings(row_tokens=32), 4, stage)
    assert footprint.exported.platforms == ("tpu",)
