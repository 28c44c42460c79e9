"""Real weights from the Hugging Face hub."""

import pytest
import torch
import transformers

from skipnet.hub import model_folder
from skipnet.lm.api import LanguageModel

PROMPTS = [
    "Explain why the sky is blue.",
    "Write a long story about a lighthouse keeper and her cat.",
]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_64_greedy_tokens_are_transformers_and_int8_costs_little(name, texts):
    folder = model_folder(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = reference.generate(**inputs, max_new_tokens=64, do_sample=False)
    expected = output[:, inputs["input_ids"].shape[1] :].tolist()
    assert [len(row) for row in expected] == [64, 64]

    model = LanguageModel.load(name)
    assert [g.token_ids for g in model.generate_many(PROMPTS, max_new_tokens=64)] == expected
    assert model.generate(PROMPTS[0], max_new_tokens=64).token_ids == expected[0]

    text = (texts / "wikitext-2/test_raw.txt").read_text()[:2000]
    assert LanguageModel.load(name, "int8").perplexity(text) < 1.02 * model.perplexity(text)
