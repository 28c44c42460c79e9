"""One speed for each skipnet system on a GPU, beside PyTorch on the same GPU.

The models have the real shapes and random weights, so nothing is downloaded. Run it again with
RUNKIT_BACKEND=cpu to see what the CPU's choices would cost there.
"""

import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

from benchmarks.common import show, timed
from runkit import backend
from runkit.distributed.devices import data_mesh
from runkit.settings import LoopSettings
from runkit.training.step import Schedule, compiled_step, initial_state
from skipnet.essays.model.encoder import Encoder, encode
from skipnet.essays.model.windows import pack
from skipnet.lm.api import LanguageModel
from skipnet.lm.decoding.prompts import Prompt
from skipnet.vision.api import load_model
from skipnet.vision.compression.training import Frozen, Objective, preconditioners, zero_deltas
from skipnet.vision.data.images import Images
from tests.skipnet.tiny import save_tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOLLM2_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
rng = np.random.default_rng(0)


def rate(count, function):
    """The best of three, after a call that compiles."""
    return count / min([timed(function) for _ in range(4)][1:])


def decoding(folder, new_tokens=64):
    save_tiny("llama deep", folder)  # For its tokenizer.
    config = transformers.LlamaConfig(**SMOLLM2_135M, tie_word_embeddings=True)
    peer = transformers.LlamaForCausalLM(config)
    peer.save_pretrained(folder)
    peer, model = peer.to(DEVICE, torch.bfloat16).eval(), LanguageModel.load(folder, "bfloat16")
    tokens = rng.integers(256, size=(8, 32))
    prompts = [Prompt((), tuple(row)) for row in tokens.tolist()]
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "pad_token_id": 0}

    def ours():
        model.generate_many(prompts, max_new_tokens=new_tokens, ignore_end=True, batch_size=8)

    def theirs():
        peer.generate(torch.tensor(tokens, device=DEVICE), do_sample=False, **lengths).tolist()

    count = len(tokens) * new_tokens
    show("lm: tokens decoded a second", ours=rate(count, ours), pytorch=rate(count, theirs))


def fine_tuning(folder, batch=128, steps=10):
    peer = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    peer.save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224}).save_pretrained(folder)
    model, loop = load_model(folder), LoopSettings()
    pixels, labels = rng.integers(256, size=(batch, 224, 224, 3), dtype="u1"), np.arange(batch)
    frames = preconditioners(model, Images("", list(pixels[:8]), labels[:8], ()))
    frozen = jax.device_put(Frozen(model.network, frames, None, None))
    step = compiled_step(Objective(model.card.preprocessing, 1), frozen, loop, data_mesh())
    states = [jax.tree.map(np.array, initial_state(zero_deltas(model.network), loop))]
    width = backend.current().microbatch_images
    parts = pixels.reshape(-1, width, 224, 224, 3), labels.reshape(-1, width)

    def ours():
        for _ in range(steps):
            states[0], loss = step(states[0], parts, Schedule())
        loss.block_until_ready()

    peer = peer.to(DEVICE, memory_format=torch.channels_last).eval()  # Frozen batch norm, as ours.
    optimiser = torch.optim.AdamW(peer.parameters(), fused=True)
    torch.backends.cudnn.benchmark = True

    def theirs():
        for _ in range(steps):
            images = torch.from_numpy(pixels).to(DEVICE).permute(0, 3, 1, 2) / 255
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = peer(images, labels=torch.from_numpy(labels).to(DEVICE)).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        loss.item()

    count = batch * steps
    show("vision: images trained on a second", ours=rate(count, ours), pytorch=rate(count, theirs))


def encoding(folder, essays=2048, tokens=256):
    peer = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig())
    peer.save_pretrained(folder)
    peer, mesh = peer.distilbert.to(DEVICE, torch.bfloat16).eval(), data_mesh()
    encoder, windows = (
        Encoder.trained(folder, {}, "bfloat16", mesh),
        rng.integers(999, size=(essays, tokens)),
    )

    def ours():
        encode(encoder, pack([[row] for row in windows], tokens), [tuple(range(6))], "mean", mesh)

    @torch.inference_mode()
    def theirs():
        batches = torch.from_numpy(windows).to(DEVICE).split(128)
        torch.cat([peer(part).last_hidden_state.mean(1) for part in batches]).cpu()

    show("essays: windows encoded a second", ours=rate(essays, ours), pytorch=rate(essays, theirs))


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU.
    show("device", kind=jax.devices()[0].device_kind, jax=jax.__version__, torch=torch.__version__)
    for benchmark in (decoding, fine_tuning, encoding):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch))
