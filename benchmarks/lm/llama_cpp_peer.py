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
        self.rows, self.prefixes = rows, {}

    def generate(self, prompts, new_tokens, prefix=(), end=None, lookup=None):
        """Each prompt's greedy tokens. As in llama.cpp's server, a free row takes the next prompt,
        and keeps its cached `prefix`. `lookup` is its own drafter, or None."""
        memory, written = llama_cpp.llama_get_memory(self.context), [[] for _ in prompts]
        waiting, running, held = list(enumerate(prompts))[::-1], {}, {}
        while waiting or running:
            for row in range(self.rows):
                if row not in running and waiting:
                    index, prompt = waiting.pop()
                    running[row] = index, [*prefix, *prompt]
                    held[row] = len(prefix) * (self.prefixes.get(row) == prefix)
                    self.prefixes[row] = prefix
            drafts = {}
            for row, (_, text) in running.items():
                llama_cpp.llama_memory_seq_rm(memory, row, held[row], -1)
                drafts[row] = lookup(np.array(text, np.intc)).tolist() if lookup else []
            slots = self._decode({row: text for row, (_, text) in running.items()}, held, drafts)
            for row, (index, text) in list(running.items()):
                for slot, draft in enumerate([*drafts[row], None], slots[row]):
                    held[row] = len(text)
                    text.append(token := self._best(slot))
                    written[index].append(token)
                    if token == end or len(written[index]) == new_tokens:
                        del running[row]
                    if token != draft or row not in running:
                        break
        return written

    def _decode(self, texts, held, drafts):
        """Returns the batch's slot of each text's last token. Its drafts follow it."""
        batch, slot, last_slots = self.batch, 0, {}
        for row, text in texts.items():
            last_slots[row] = slot + len(text) - held[row] - 1
            for position, token in enumerate(text[held[row] :] + drafts[row], held[row]):
                batch.token[slot], batch.pos[slot] = token, position
                batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, row
                batch.logits[slot] = slot >= last_slots[row]
                slot += 1
        batch.n_tokens = slot
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        return last_slots

    def _best(self, slot):
        logits = llama_cpp.llama_get_logits_ith(self.context, slot)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())


if __name__ == "__main__":
    write_gguf(*map(Path, sys.argv[1:]))
