"""A pretrained model's weights, tokenizer and chat template."""
