import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from matplotlib.figure import Figure

from runkit.errors import UserError
from skipnet.lm.api import Generation, StaticCut, draw_layers
from skipnet.lm.commands.generate import Flags, main
from skipnet.lm.commands.model_flags import ModelFlags
from skipnet.lm.settings import DecodeSettings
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


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_a_picture_replaces_only_an_earlier_one(tiny, tmp_path, suffix):
    written = Generation("a", np.zeros((1, 2), bool), 1, [97], True, False, 1, 1)
    for _ in range(2):
        draw_layers(written, tiny.tokenizer, tmp_path / f"layers{suffix}")
    Figure().savefig(other := tmp_path / f"chart{suffix}")
    kept = other.read_bytes()
    with pytest.raises(UserError, match="is not a picture of layers"):
        draw_layers(written, tiny.tokenizer, other)
    assert other.read_bytes() == kept


def test_a_picture_may_not_replace_the_prompt_or_be_a_url(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (prompt := tmp_path / "logo.svg").write_text("<svg/>")
    source, decoding = ModelFlags(model=str(tiny_folder)), DecodeSettings(max_new_tokens=1)
    for picture, message in [(prompt, "is an input"), (Path("unknown://x/a.png"), "URL")]:
        with pytest.raises(UserError, match=message):
            main(Flags(source=source, decoding=decoding, prompt_file=[prompt], picture=picture))


@pytest.mark.parametrize(
    ("prompt", "flags", "message"),
    [
        ("", {}, "the prompt is empty"),
        ("a", {"skip": 0.5}, "--policy none does not use --skip"),
        ("a", {"policy": "static"}, "--policy static needs --skip"),
    ],
)
def test_a_mistake_is_named(tiny_folder, prompt, flags, message):
    source = ModelFlags(model=str(tiny_folder), **flags)
    with pytest.raises(UserError, match=message):
        main(Flags(source=source, decoding=DecodeSettings(), prompt=[prompt]))


def test_a_mistake_exits_2_with_one_line(tiny_folder):
    done = generate("--model", tiny_folder, "--prompt", "x" * 300)
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert "context window of 256" in line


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
