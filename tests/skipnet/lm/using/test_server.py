"""The `openai` client, against servers that these tests start on loopback."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest
import torch
import transformers

from runkit.errors import UserError
from skipnet.lm.api import Server, ServerSettings
from skipnet.lm.decoding.scheduler import Scheduler
from skipnet.lm.runs.labels import Classifier
from skipnet.lm.tasks.task import Task

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def serving(model, run=None, **limits):
    with (
        Server(model, run, ServerSettings(port=0, **limits), name="tiny") as server,
        openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0, timeout=120) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(tiny):
    with serving(tiny, default_max_tokens=6, max_context=100, max_request_bytes=2000) as client:
        yield client


def sent(client, path, body=None, headers=None):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=120)
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    return connection


def reply(*request):
    connection = sent(*request)
    response = connection.getresponse()
    status, body = response.status, json.load(response)
    connection.close()
    return status, body


def wait_for(client, **load):
    for _ in range(3000):
        if load.items() <= (found := reply(client, "/health")[1]).items():
            return
        time.sleep(0.02)
    pytest.fail(f"the load is still {found}")


def test_32_clients_each_get_the_text_that_they_would_get_alone(tiny, client):
    def settings(index):
        return {"temperature": 0.8, "seed": index} if index % 4 == 0 else {}

    def ask(index):
        asked = {"messages": [{"role": "user", "content": f"no. {index:02}"}], **settings(index)}
        asked |= {"model": "tiny", "max_tokens": 3 + index % 3, "stream": index % 2 == 1}
        together.wait()
        response = client.chat.completions.create(**asked)
        if asked["stream"]:
            return "".join(chunk.choices[0].delta.content or "" for chunk in response)
        return response.choices[0].message.content

    together = threading.Barrier(32)
    with ThreadPoolExecutor(32) as pool:
        texts = list(pool.map(ask, range(32)))
    alone = [
        tiny.generate(f"no. {i:02}", max_new_tokens=3 + i % 3, **settings(i)) for i in range(32)
    ]
    assert texts == [generation.text for generation in alone]
    assert len(set(texts)) > 8


def test_completions_of_several_prompts_whole_and_streamed(tiny, client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    expected = [tiny.generate(text, raw=True, max_new_tokens=6).text for text in ("ab", "cde")]
    asked = {"model": "any", "prompt": ["ab", "cde"], "n": 1, "temperature": 0, "top_p": 0.5}
    whole = client.completions.create(**asked)
    assert [(c.text, c.finish_reason) for c in whole.choices] == [(t, "length") for t in expected]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 12)
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(c.text for c in choices if c.index == i) for i in (0, 1)] == expected
    assert last.usage == whole.usage


def test_a_stop_string_ends_the_text(tiny, client):
    text = tiny.generate("ab", raw=True, max_new_tokens=6).text
    stop = next(character for character in text[1:] if character not in (text[0], "\ufffd"))
    [choice] = client.completions.create(model="", prompt="ab", stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")


def test_logprobs_are_those_of_transformers(tiny, tiny_folder, client):
    tokens = tiny.tokenizer.encode("Où est")
    asked = {"model": "tiny", "prompt": [tokens], "max_tokens": 2, "logprobs": 1}
    [echoed] = client.completions.create(**asked, echo=True).choices
    new = tiny.generate("Où est", raw=True, max_new_tokens=2)
    whole = torch.tensor(tokens + new.token_ids)
    with torch.no_grad():
        peer = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
        expected = peer(whole[None]).logits[0, :-1].log_softmax(-1)
    first, *found = echoed.logprobs.token_logprobs
    np.testing.assert_allclose(found, expected.gather(1, whole[1:, None])[:, 0], atol=1e-3)
    best = [max(top.values()) for top in echoed.logprobs.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected.max(1).values, atol=1e-3)
    assert (first, echoed.text) == (None, "Où est" + new.text)
    assert echoed.logprobs.tokens[:4] == ["O", "", "ù", " "]
    assert echoed.logprobs.text_offset[:5] == [0, 1, 1, 2, 3]

    [plain] = client.completions.create(**asked).choices
    assert plain.logprobs.token_logprobs == pytest.approx(found[-2:])
    [scored] = client.completions.create(**asked | {"max_tokens": 0}, echo=True).choices
    assert scored.logprobs.token_logprobs[1:] == pytest.approx(found[:-2], abs=1e-4)


def test_a_run_puts_its_template_round_the_prompt(tiny, run_of):
    run = run_of(Task("repeat", "Say:\n{text}\n", "answer"))
    expected = tiny.generate(run.prompt(tiny, "Hello"), max_new_tokens=6).text
    with serving(tiny, run, default_max_tokens=6) as client:
        chat = client.chat.completions.create(model="", messages=HELLO)
        completion = client.completions.create(model="", prompt="Hello")
    assert chat.choices[0].message.content == completion.choices[0].text == expected


def test_a_classification_answers_with_its_label(tiny, run_of):
    task = Task("stars", "Rate:\n{text}\n", "stars", "accuracy", {"1": "1", "10": "10"})
    run = run_of(task)
    [expected] = Classifier(tiny, task)([run.prompt(tiny, "Hello")])
    with serving(tiny, run) as client:
        messages = [{"role": "system", "content": "Be helpful."}, *HELLO]
        [choice] = client.chat.completions.create(model="", messages=messages).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    assert list(choice.probabilities.values()) == pytest.approx(expected.probabilities)


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        ({"prompt": "a", "n": 2}, {}, 400, "n is not supported"),
        ({"prompt": "a", "min_p": 0.1}, {}, 400, "min_p is not supported"),
        ({"prompt": "a", "temperature": -1}, {}, 400, "temperature"),
        ({"prompt": "a", "max_tokens": 100}, {}, 400, "give max_tokens 99"),
        ({"prompt": "a", "logprobs": 1, "stream": True}, {}, 400, "cannot be streamed"),
        ({"prompt": [260]}, {}, 400, "token ids from 0 to 259"),
        ({"prompt": ["a", 1]}, {}, 400, "prompt: give a string"),
        ({"prompt": ["a"] * 73}, {}, 400, "send 72 at most"),
        ("{", {}, 400, "not JSON"),
        ({"prompt": "a" * 2000}, {}, 413, "over 2,000 bytes"),
        ({"prompt": "a"}, {"Host": "localhost.example"}, 403, "Host header"),
        ({"prompt": "a"}, {"Origin": "https://page.example"}, 403, "web pages"),
    ],
)
def test_a_refusal_says_why(client, body, headers, status, message):
    content = body if isinstance(body, str) else json.dumps(body)
    found, answer = reply(client, "/v1/completions", content, headers)
    assert found == status and message in answer["error"]["message"]
    wait_for(client, prompts=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(tiny, stream, monkeypatch):
    step = Scheduler.step

    def stalled(scheduler):
        """Admits a request and never ends it, so only its client's leaving can free the row."""
        time.sleep(0.01)
        return [] if scheduler.running else step(scheduler)

    body = json.dumps({"prompt": "ab", "max_tokens": 200, "ignore_eos": True, "stream": stream})
    monkeypatch.setattr(Scheduler, "step", stalled)
    with serving(tiny, batch_size=1, max_queue=1) as client:
        connections = [sent(client, "/v1/completions", body) for _ in range(2)]
        wait_for(client, prompts=2, running=1)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            client.completions.create(model="", prompt="ab")
        for connection in connections:
            connection.close()
        wait_for(client, prompts=0, running=0, generated_tokens=0)


def test_the_server_outlives_a_failed_step(tiny, client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "step", lambda _: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            client.completions.create(model="", prompt="ab")
        with pytest.raises(openai.APIError, match="see its log"):
            list(client.completions.create(model="", prompt="ab", stream=True))
    [choice] = client.completions.create(model="", prompt="ab").choices
    assert choice.text == tiny.generate("ab", raw=True, max_new_tokens=6).text


def test_a_port_that_is_taken_is_named(tiny, client):
    second = Server(tiny, settings=ServerSettings(port=client.base_url.port))
    with pytest.raises(UserError, match="choose another --port"), second:
        pass
