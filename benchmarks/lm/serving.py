"""`lm serve` under 32 concurrent clients: speed, memory, texts and disconnections.

python -m benchmarks.lm.serving [MODEL]
"""

import http.client
import json
import re
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai

from benchmarks.common import show, start
from benchmarks.lm.inputs import SMALL, TEXTS

CLIENTS = 32
WAVES = 2
NEW_TOKENS = 64
LONGEST_PROMPT = 160
"""In characters, which leaves out the records that quote a long passage."""


def dolly_prompts():
    records = map(json.loads, (TEXTS / "dolly/valid.jsonl").read_text().splitlines())
    prompts = (f"{record['instruction']}\n{record['input']}".strip() for record in records)
    return [prompt for prompt in prompts if len(prompt) <= LONGEST_PROMPT][: CLIENTS * WAVES]


def request_for(prompt):
    messages = [{"role": "user", "content": prompt}]
    return {"model": "served", "messages": messages, "max_tokens": NEW_TOKENS}


def ask(client, prompt):
    """The text, its length in tokens, and the seconds until its first piece."""
    began, first, text = time.perf_counter(), None, ""
    usage = {"include_usage": True}
    for chunk in client.chat.completions.create(
        **request_for(prompt), stream=True, stream_options=usage
    ):
        if chunk.choices and (piece := chunk.choices[0].delta.content):
            first, text = first or time.perf_counter() - began, text + piece
    return text, chunk.usage.completion_tokens, first or 0


def wait_for(server, port, **load):
    """The server's load, once it has these values."""
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request("GET", "/health")
            if load.items() <= (found := json.load(connection.getresponse())).items():
                return found
        except ConnectionRefusedError:
            pass
        finally:
            connection.close()
        time.sleep(0.02)
    raise SystemExit(f"the server's load never became {load}")


def gigabytes(server):
    status = Path(f"/proc/{server.pid}/status").read_text()
    fields = {"gigabytes": "VmRSS", "peak_gigabytes": "VmHWM"}
    return {k: int(re.search(rf"{f}:\s*(\d+)", status)[1]) * 1024 / 1e9 for k, f in fields.items()}


def measure_waves(server, client, prompts):
    """The first round compiles. The second repeats it, and should need no more memory."""
    for repeat in range(2):
        texts = []
        for wave in range(WAVES):
            began = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as pool:
                asked = prompts[wave * CLIENTS : (wave + 1) * CLIENTS]
                own, tokens, firsts = zip(*pool.map(partial(ask, client), asked), strict=True)
            texts += own
            show(
                "serving",
                wave=repeat * WAVES + wave,
                tokens_per_second=sum(tokens) / (time.perf_counter() - began),
                longest_wait_seconds=max(firsts),
                **gigabytes(server),
            )
    return texts


def measure_alone(client, prompts, texts):
    began = time.perf_counter()
    alone, tokens, _ = zip(*map(partial(ask, client), prompts), strict=True)
    show(
        "serving alone",
        prompts=len(prompts),
        tokens_per_second=sum(tokens) / (time.perf_counter() - began),
        same_text=sum(a == b for a, b in zip(alone, texts, strict=True)) / len(prompts),
    )


def measure_disconnections(server, port, prompts, stream):
    before = wait_for(server, port, prompts=0)["generated_tokens"]
    connections = [http.client.HTTPConnection("127.0.0.1", port) for _ in prompts]
    for connection, prompt in zip(connections, prompts, strict=True):
        body = request_for(prompt) | {"stream": stream, "ignore_eos": True}
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
    wait_for(server, port, prompts=len(prompts))
    began = time.perf_counter()
    for connection in connections:
        connection.close()
    load = wait_for(server, port, prompts=0, running=0)
    show(
        "serving disconnections",
        stream=stream,
        clients=len(prompts),
        freed_before_finishing=len(prompts) - (load["generated_tokens"] - before) // NEW_TOKENS,
        seconds_until_idle=time.perf_counter() - began,
    )


def main(model=SMALL):
    prompts = dolly_prompts()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as cache:
        flags = "--model", model, "--precision", "int8", "--port", port
        server = start("skipnet", "lm", "serve", *flags, cache=cache)
        try:
            wait_for(server, port)
            url = f"http://127.0.0.1:{port}/v1"
            client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
            texts = measure_waves(server, client, prompts)
            measure_alone(client, prompts[::WAVES], texts[::WAVES])
            for stream in (True, False):
                measure_disconnections(server, port, prompts[:CLIENTS], stream)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
