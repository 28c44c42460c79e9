import json
import os
import subprocess
import sys

import pytest
import transformers

from skipnet.lm.footprint import decoding_footprint
from tests.helpers import ROOT
from tests.skipnet.tiny import save_tiny

SHARDED = """
import json, sys, jax
jax.config.update("jax_num_cpu_devices", 4)
from skipnet.lm.api import LanguageModel, SkipDecode
from skipnet.lm.decoding.prompts import batch_of

def share(tree):
    arrays = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in arrays) / sum(x.nbytes for x in arrays)

for devices in (jax.devices()[:1], jax.devices()):
    model = LanguageModel.load(sys.argv[1], sys.argv[2], devices)
    model = model.using(SkipDecode(float(sys.argv[3])))
    written = model.generate_many(["One prompt", "and a longer one"], max_new_tokens=16)
    engine, batch = model.engine, batch_of([model.encode("One prompt")] * 2)
    cache = engine._cache(batch, engine.read(batch, model.policy), 128)
    print(json.dumps([[g.token_ids for g in written], share(engine.decoder), share(cache.layers)]))
"""


@pytest.mark.parametrize(
    ("name", "precision", "skip"),
    [("llama deep", "float32", 0.5), ("llama deep", "int8", 0), ("falcon", "float32", 0)],
)
def test_four_devices_share_the_model_and_give_the_same_tokens(name, precision, skip, tmp_path):
    save_tiny(name, tmp_path)
    program = [sys.executable, "-c", SHARDED, tmp_path, precision, str(skip)]
    # Unoptimised code rounds otherwise, and in int8 that changes the third token.
    flags = os.environ["XLA_FLAGS"].replace("level=0", "level=1")
    output = subprocess.check_output(program, cwd=ROOT, env=os.environ | {"XLA_FLAGS": flags})
    (one, _, _), (four, weights, cache) = map(json.loads, output.splitlines())
    # In int8, the order of a sum can move a rounding, and in time that breaks a near tie.
    compared = 4 if precision == "int8" else 16
    assert [row[:compared] for row in four] == [row[:compared] for row in one]
    assert weights < 0.35
    assert cache == 0.25


@pytest.mark.parametrize(("precision", "bytes_per_weight"), [("bfloat16", 2), ("int8", 1)])
def test_llama_2_7b_lowers_for_eight_tpus(precision, bytes_per_weight, tmp_path):
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained(tmp_path)
    footprint = decoding_footprint(tmp_path, precision, devices=8, rows=8, slots=4096)
    assert (footprint.exported.platforms, footprint.exported.nr_devices) == (("tpu",), 8)
    assert footprint.weights == pytest.approx(6.738 * bytes_per_weight / 8, rel=0.04)
    assert footprint.cache == pytest.approx(2 * 32 * 8 * 4096 * 4096 * 2 / 8e9)
    text = footprint.exported.mlir_module()
    assert "stablehlo.while" in text
    assert "stablehlo.case" in text
