"""llama.cpp at Q8_0, driven through its C API so that Python adds next to nothing."""

import json
import os
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np


def write_gguf(folder, path):
    """A Llama checkpoint as Q8_0, with no tokenizer: the benchmarks pass token ids."""
    from skipnet.hub import Tensors  # It imports JAX, for which a timed peer must not pay.

    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors, q8 = Tensors(folder), gguf.GGMLQuantizationType.Q8_0
    for name in tensors.files:
        tensor = tensors.read(name).astype(np.float32)
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring channels, where transformers pairs a head's halves.
            tensor = (
                tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        target = names.get_name(name, try_suffixes=[".weight"])
        if tensor.ndim == 2:
            writer.add_tensor(target, gguf.quantize(tensor, q8), raw_dtype=q8)
        else:
            writer.add_tensor(target, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, path, rows, slots, flash_attention):
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = rows * slots
        settings.n_seq_max = rows
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        settings.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.batch = llama_cpp.llama_batch_init(rows * slots, 0, 1)

    def steps(self, prompts, new_tokens, stop=(), reused=0):
        """Greedy decoding: yields {row: token} for each step.

        The first `reused` tokens of each prompt are those of the last call, and stay cached.
        """
        memory = llama_cpp.llama_get_memory(self.context)
        llama_cpp.llama_memory_seq_rm(memory, -1, reused, -1)
        pending = {row: prompt[reused:] for row, prompt in enumerate(prompts)}
        positions = [reused] * len(prompts)
        for _ in range(new_tokens):
            chosen = self._advance(pending, positions)
            yield chosen
            pending = {row: [token] for row, token in chosen.items() if token not in stop}
            if not pending:
                return

    def _advance(self, pending, positions):
        batch, slot, last_slots = self.batch, 0, {}
        for row, tokens in pending.items():
            for token in tokens:
                batch.token[slot], batch.pos[slot], batch.logits[slot] = token, positions[row], 0
                batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, row
                positions[row] += 1
                slot += 1
            batch.logits[slot - 1], last_slots[row] = 1, slot - 1
        batch.n_tokens = slot
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        return {row: self._best(slot) for row, slot in last_slots.items()}

    def _best(self, slot):
        logits = llama_cpp.llama_get_logits_ith(self.context, slot)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())


if __name__ == "__main__":
    write_gguf(*map(Path, sys.argv[1:]))
