import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from runkit.errors import UserError
from runkit.settings import as_plain
from runkit.storage.rundir import RunDirectory
from skipnet import __main__ as cli
from skipnet.hub import model_record
from skipnet.lm.api import (
    FixedLayers,
    LanguageModel,
    Learned,
    SkipDecode,
    StaticCut,
    TrainedRun,
    TrainSettings,
    export,
)
from skipnet.lm.decoding.prompts import Prompt, batch_of
from skipnet.lm.runs.trained import SYSTEM
from skipnet.lm.tasks.task import BUILT_IN
from skipnet.lm.training.stages import lineage
from skipnet.transformer.loading import saving
from tests.runkit.stand_in import gcsfs
from tests.skipnet.tiny import END, SETTINGS, VOCABULARY, save_tiny

TOKENS = tuple(range(40, 48))
LAYERS = 6
SHAPES = {"qkv": (128, 64), "out": (64, 64), "up": (256, 64), "down": (64, 128)}


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def our_logits(model, prompt):
    states = model.engine.read(batch_of([prompt]), model.policy).states[0]
    return np.asarray(model.engine.decoder.logits(states))[: len(prompt.rest)]


def greedy(model):
    return model.generate(torch.tensor([TOKENS]), max_new_tokens=8)[0, len(TOKENS) :].tolist()


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def backbone(tuning):
    rng = np.random.default_rng(1)
    shapes = {}
    for role, (outputs, inputs) in SHAPES.items():
        full = {"weight": (outputs, inputs)}
        parts = full if tuning == "full" else {"up": (outputs, 4), "down": (4, inputs)}
        shapes |= {f"block.{role}.{part}": shape for part, shape in parts.items()}
    return {k: 0.15 * rng.standard_normal((LAYERS, *v), np.float32) for k, v in shapes.items()}


def fabricated_run(base, path, stages, tuning="lora", **choice):
    """A finished run that chose the first of `stages`, each of which holds the arrays given."""
    settings = TrainSettings(model=str(base), tuning=tuning, skip=0.34, bottleneck=4)
    description = model_record(str(base))
    description |= {"tasks": [as_plain(BUILT_IN["sst2"])], "settings": as_plain(settings)}
    with RunDirectory.claim(path, SYSTEM, description) as directory:
        for name in {parent for stage in stages for parent in lineage(settings, stage)}:
            directory.stage(name).save_best(stages.get(name, {}), {"step": 1})
            directory.stage(name).finish({"steps": 1})
        chosen = {"stage": next(iter(stages)), "threshold": None, "scores": {}}
        chosen |= dict.fromkeys(["skip_ratio", "seconds", "speed_up"], 1.0)
        directory.finish({"stages": {}, "choice": choice, "candidates": [chosen], "chosen": chosen})
    return TrainedRun.open(path)


@pytest.mark.parametrize("name", SETTINGS)
def test_every_family_loses_its_skipped_layers_and_nothing_else(name, tmp_path, monkeypatch):
    depth = {"n_layer" if name.startswith("gpt2") else "num_hidden_layers": 4}
    # Only the last layer slides, and over fewer tokens than the text has.
    sliding = {"sliding_window": 5, "max_window_layers": 3} if name == "qwen2" else {}
    monkeypatch.setitem(SETTINGS, name, SETTINGS[name] | depth | sliding)
    monkeypatch.setattr(saving, "SHARD_BYTES", 100_000)
    reference = save_tiny(name, tmp_path / "base")
    result = export(tmp_path / "base", tmp_path / "out", policy=FixedLayers((1,)))

    [layers] = (x for x in reference.modules() if isinstance(x, torch.nn.ModuleList))

    def skip(_, inputs, keywords, output):
        return (inputs[0], *output[1:]) if isinstance(output, tuple) else inputs[0]

    layers[1].register_forward_hook(skip, with_kwargs=True)
    np.testing.assert_allclose(logits(loaded(tmp_path / "out")), logits(reference), atol=1e-4)
    assert (result["layers"], result["removed_layers"]) == (3, [1])
    assert len(LanguageModel.load(tmp_path / "out").engine.decoder.layers) == 3


@pytest.mark.parametrize("tuning", ["lora", "qlora", "full"])
def test_a_run_gives_the_same_logits_and_text_in_transformers(tuning, tiny_folder, tmp_path):
    run = fabricated_run(tiny_folder, tmp_path / "run", {"static": backbone(tuning)}, tuning)
    result = export(run, tmp_path / "out")
    ours, theirs = run.model(precision="float32"), loaded(tmp_path / "out")
    text = (*TOKENS, *(written := greedy(theirs)))
    expected = our_logits(ours, Prompt((), text))
    np.testing.assert_allclose(logits(theirs, text), expected, atol=2e-4)
    assert written == expected[len(TOKENS) - 1 : -1].argmax(-1).tolist()
    assert (result["stage"], result["removed_layers"]) == ("static", [3, 4])
    assert any("scored in int8" in note for note in result["notes"])


@pytest.mark.parametrize("policy", [FixedLayers((2,)), StaticCut(0.2)], ids=str)
def test_a_shared_prefix_changes_the_logits_only_where_a_note_says_so(
    policy, tiny, tiny_folder, tmp_path
):
    result = export(tiny_folder, tmp_path, policy=policy)
    ours = our_logits(tiny.using(policy), Prompt(TOKENS[:4], TOKENS[4:]))
    same = np.allclose(logits(loaded(tmp_path))[4:], ours, atol=2e-4)
    assert same == (not result["notes"])


def test_a_shortlist_restricts_the_text_in_transformers(tiny_folder, tmp_path):
    stages = {"static": backbone("lora"), "dense": backbone("lora")}
    run = fabricated_run(tiny_folder, tmp_path / "run", stages, shortlist=True, precision="float32")
    run.save_shortlist(allowed := [*range(60, 90), END])
    export(run, tmp_path / "short")
    model = loaded(tmp_path / "short")
    assert set(greedy(model)) <= set(allowed)
    assert set(range(VOCABULARY)) - set(model.generation_config.suppress_tokens) == set(allowed)
    for name, options in {"whole": {"whole_head": True}, "dense": {"stage": "dense"}}.items():
        export(run, tmp_path / name, **options)
        assert not set(greedy(loaded(tmp_path / name))) <= set(allowed)


def test_the_base_models_precision_and_sampling_are_left_behind(tiny_folder, tmp_path):
    base = shutil.copytree(tiny_folder, tmp_path / "base")
    loaded(base).to(torch.bfloat16).save_pretrained(base)
    expected = greedy(loaded(base).float())
    update_json(base / "generation_config.json", do_sample=True, repetition_penalty=0.1)
    update_json(base / "config.json", _name_or_path=str(base))
    export(base, out := tmp_path / "out")
    assert (model := loaded(out)).dtype == torch.float32
    assert greedy(model) == expected
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in out.iterdir())


def test_the_command_writes_a_folder_whose_readme_gives_the_prompt(
    tiny, tiny_folder, tmp_path, monkeypatch, capsys
):
    stages = {"static": backbone("lora"), "dense": backbone("lora")}
    run, out = fabricated_run(tiny_folder, tmp_path / "run", stages), tmp_path / "out"
    flags = f"--run {run.directory.path} --dense --policy layers --layers 1 4 --out {out} --json"
    monkeypatch.setattr(sys, "argv", ["skipnet", "lm", "export", *flags.split()])
    cli.main()
    result = json.loads(capsys.readouterr().out)
    assert (result["stage"], result["removed_layers"]) == ("dense", [1, 4])

    tokenizer, card = (
        transformers.AutoTokenizer.from_pretrained(out),
        (out / "README.md").read_text(),
    )
    assert repr(template := run.task().template) in card and "no chat template" in card
    assert f"| `1` | `positive` | {tiny.label_tokens(run.task().words)[1]} |" in card
    prompt = run.prompt(tiny, "Fine.")
    assert tokenizer.encode(template.format(sentence="Fine.")) == [*prompt.prefix, *prompt.rest]
    chat = [{"role": "user", "content": "Hi"}]
    rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert rendered == tiny.tokenizer.chat(chat)


def test_what_transformers_cannot_run_is_refused(tiny_folder, tmp_path):
    adapters = {"controller.up": np.ones((LAYERS, 4, 64), np.float32)}
    stages = {"joint": {}, "adapters": adapters, "dense": backbone("lora")}
    run = fabricated_run(tiny_folder, tmp_path / "run", stages)
    for source, options, message in [
        (run, {}, "stage joint, controllers choose .*; export --stage finetune or --stage dense$"),
        (run, {"policy": FixedLayers((2,))}, "an adapter runs"),
        (run, {"stage": "static"}, "has not finished"),
        (replace(run, base=str(tmp_path)), {}, "has no config.json"),
        (tiny_folder, {"policy": SkipDecode(0.3)}, "from token to token.*--policy static"),
        (tiny_folder, {"policy": Learned()}, "controllers choose"),
        (tiny_folder, {"stage": "dense"}, "need a run"),
    ]:
        with pytest.raises(UserError, match=message):
            export(source, tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_nothing_is_overwritten_or_left_half_written(tiny_folder, tmp_path):
    base = shutil.copytree(tiny_folder, tmp_path / "base")
    for taken in (base, base / "config.json"):
        with pytest.raises(UserError, match="is not an empty folder"):
            export(base, taken)
    tensors = load_file(path := base / "model.safetensors")
    save_file(tensors | {"model.extra.weight": np.ones(1, np.float32)}, path)
    with pytest.raises(UserError, match="unmatched"):
        export(base, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [base]


def test_a_bucket_gets_the_folder_and_nothing_else(tiny_folder, empty_bucket, tmp_path):
    export(tiny_folder, "gs://bucket/exported")
    export(tiny_folder, tmp_path)
    assert gcsfs.objects() == sorted(f"bucket/exported/{x.name}" for x in tmp_path.iterdir())
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
