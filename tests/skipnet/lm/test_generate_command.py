import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import matplotlib.image
import pytest

from skipnet.lm.api import StaticCut
from tests.helpers import command


def generate(*arguments, **environment):
    return command("skipnet", "lm", "generate", *arguments, **environment)


def test_json_streamed_text_and_picture(tiny, tiny_folder, tmp_path):
    expected = tiny.using(StaticCut(0.5)).generate("Cost: $5 or $6", max_new_tokens=20)
    flags = "--model", tiny_folder, "--prompt", "Cost: $5 or $6", "--max-new-tokens", 20
    flags += "--policy", "static", "--skip", 0.5
    result = json.loads(generate(*flags, "--json", "--picture", tmp_path / "layers.png").stdout)
    assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
    assert result["skip_ratio"] == 0.5
    assert result["skipped_layers"][0] == [2, 3, 4]
    assert result["tokens_per_second"] > 0
    assert matplotlib.image.imread(tmp_path / "layers.png").std() > 0
    assert generate(*flags).stdout.split() == expected.text.split()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "x" * 300], "context window of 256"),
        (["--prompt", "a", "--skip", "0.5"], "--policy none does not use --skip"),
        (["--prompt", "a", "--policy", "static"], "--policy static needs --skip"),
    ],
)
def test_a_mistake_exits_2_with_one_line(tiny_folder, flags, message):
    done = generate("--model", tiny_folder, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert message in line


def test_a_model_that_the_hub_lacks_is_named(tmp_path):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        done = generate(
            "--model", "no/model", "--prompt", "a", HF_ENDPOINT=address, HF_HOME=str(tmp_path)
        )
        hub.shutdown()
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert "no/model: not a folder, and not found" in line
