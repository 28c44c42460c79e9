import json

import pytest

from runkit.errors import UserError
from skipnet.lm.api import TrainSettings
from skipnet.lm.runs.evaluation import read_eval_set
from skipnet.lm.tasks.reading import read_examples
from skipnet.lm.tasks.task import CHAT, Example
from skipnet.lm.training.corpus import Corpus, Encoder
from tests.skipnet.tiny import END


def said(*turns):
    return [dict(zip(["role", "content"], turn.split(":"), strict=True)) for turn in turns]


def written(path, *conversations):
    path.write_text("".join(json.dumps({"messages": c}) + "\n" for c in conversations))
    return path


def test_each_answer_is_an_example_whose_prompt_is_all_before_it(tmp_path):
    talk = said("system:s", "assistant:hi", "user:a", "assistant:b", "user:c")
    talk += [{"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}]
    talk += [*said("tool:4", "assistant:d", "user:e"), {**said("assistant:f")[0], "weight": 0}]
    examples = read_examples(CHAT, written(tmp_path / "a.jsonl", talk), "train")
    assert examples == [(talk[:3], "b"), (talk[:7], "d")]


def test_messages_need_no_task_and_go_through_the_chat_template(tiny, tmp_path):
    talks = [said("user:Hi", "assistant:Yes?", f"user:{n}", f"assistant:{-n}") for n in range(12)]
    path, settings = written(tmp_path / "train.jsonl", *talks), TrainSettings(row_tokens=96)
    corpus = Corpus.read(settings, [tmp_path], None)
    [(task, training)], [(_, held)] = corpus.training, corpus.held_out
    assert task == CHAT and len(held) == 2 and not any(example in training for example in held)

    prompt = tiny.encode(talks[5][:3])
    packer = Encoder(settings, tiny.tokenizer, END, 256).packer(
        [(task, [Example(talks[5][:3], "-5")])]
    )
    packed = packer.rows([0])
    assert packed.rows.tokens[0, : prompt.length].tolist() == [*prompt.prefix, *prompt.rest]
    assert packed.targets[packed.counted].tolist() == [*tiny.tokenizer.encode("-5"), END]
    eval_set = read_eval_set(tiny, path, None, None, None)
    assert (eval_set.prompts[11], eval_set.references[11]) == (prompt, "-5")


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (said("user:a", "Assistant:b"), "message 2 has the role 'Assistant'"),
        (said("assistant:a", "user:b"), "has no 'assistant' message after a 'user'"),
        (said("user:a", "assistant: "), "message 2 is empty"),
        ([{"role": "user", "content": [{"type": "image"}]}], "message 1: only text"),
        ("a", "has no list of messages"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(tmp_path, messages, message):
    path = written(tmp_path / "a.jsonl", said("user:a", "assistant:b"), messages)
    with pytest.raises(UserError, match=f"a.jsonl, line 2: {message}"):
        read_examples(CHAT, path, "train")


def test_another_file_still_needs_its_task(toy_data):
    with pytest.raises(UserError, match="holds no chat messages; give --task"):
        Corpus.read(TrainSettings(), [toy_data], None)
