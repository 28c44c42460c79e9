"""From prompts to tokens: prefill, the KV cache, sampling and beams."""
