"""Time and memory at a usual size of data, and at ten times that.

The networks are tiny or train for a moment, since their cost is plainly linear and would hide the
rest: reading, splitting, tokenising, packing, fitting heads and reporting.
"""

import tempfile
from pathlib import Path

import numpy as np
import transformers

from benchmarks.common import LARGE_GRAPH, REAL_DATA, TPUGRAPHS, run, show
from benchmarks.essays.inputs import fold_0
from benchmarks.lm.inputs import SMALL, TEXTS
from benchmarks.ranking.large_files import write_large_file
from skipnet.tables import write_csv
from tpu_perf.api import read_npz


def shrunken(name, kind, folder, **sizes):
    """The model's tokenizer, with a small random network."""
    config = transformers.AutoConfig.from_pretrained(name, **sizes)
    kind.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def configs(folder, times):
    write_large_file(folder / "a.npz", read_npz(LARGE_GRAPH)[0], 200, 10_000 * times, 0)
    flags = "--collection", "layout:xla:default", "--data", TPUGRAPHS / "official", "--steps", 1
    run("tpu_perf.train", *flags, "--out", folder / "run", cache=folder.parent)
    return "tpu_perf.predict", "--run", folder / "run", folder / "a.npz"


def sentences(folder, times):
    header, *rows = (TEXTS / "glue/SST-2/train.tsv").read_text().splitlines(keepends=True)
    copies = (f"{copy} {row}" for copy in range(times) for row in rows)
    (folder / "train.tsv").write_text(header + "".join(copies))
    sizes = {"num_hidden_layers": 4, "intermediate_size": 32}
    model = shrunken(SMALL, transformers.AutoModelForCausalLM, folder / "model", **sizes)
    flags = f"--task sst2 --stages finetune --epochs {0.001 / times}".split()
    return (
        "skipnet",
        "lm",
        "train",
        "--model",
        model,
        "--data",
        folder,
        *flags,
        "--out",
        folder / "run",
    )


def images(folder, times):
    for image in REAL_DATA.glob("imagenet/*/*/*"):
        (target := folder / "data" / image.parent.relative_to(image.parents[2])).mkdir(
            0o755, True, True
        )
        for copy in range(times):
            (target / f"{copy}_{image.name}").symlink_to(image.resolve())
    flags = ["--model", "timm/resnet18.a1_in1k", "--prune", "0"]
    return (
        "skipnet",
        "vision",
        "compress",
        *flags,
        "--data",
        folder / "data",
        "--out",
        folder / "run",
    )


def essays(folder, times):
    _, found, _ = fold_0()
    rng, rows = np.random.default_rng(0), [("essay", "prompt", "score")]
    for _ in range(times):
        for text, prompt, score in zip(found.texts, found.prompts, found.scores[:, 0], strict=True):
            parts = text.split(". ")
            rows.append(
                (". ".join(parts[i] for i in rng.permutation(len(parts))), prompt, str(score))
            )
    write_csv(folder / "essays.csv", rows)
    sizes = {"n_layers": 2, "dim": 32, "hidden_dim": 32, "n_heads": 1}
    name = "distilbert/distilbert-base-uncased"
    model = shrunken(name, transformers.AutoModel, folder / "model", **sizes)
    flags = ["--tuning", "frozen", "--skip", "0", "--precision", "float32", "--window", "64"]
    places = "--model", model, "--data", folder / "essays.csv", "--out", folder / "run"
    return "skipnet", "essays", "train", *flags, *places


def main(scratch):
    for job in (configs, sentences, images, essays):
        for times in (1, 10):
            (folder := scratch / f"{job.__name__}{times}").mkdir()
            done = run(*job(folder, times), cache=scratch / f"cache{times}")
            show(job.__name__, times=times, seconds=done.seconds, gigabytes=done.peak_gigabytes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
