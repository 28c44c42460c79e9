"""Runs the docs' examples as they are written, among stand-ins for the files that they name."""

import csv
import hashlib
import re
import runpy
import shlex
import shutil
import sys

import openpyxl
import pytest

from runkit.loop import Position
from tests.helpers import ROOT, write_small_recipes
from tests.skipnet.essays.small import write_essays

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = {
    "tpu_perf": ["tpu_perf", "autotune"],
    "lm": ["lm"],
    "vision": ["vision"],
    "essays": ["essays"],
}
ORDER = ["tutorial", "training", "using", "drafting", "reference", "export", "research"]
"""A page's examples may use the runs of those before it, and of the README."""
SHORTER = {
    "tpu_perf.collect": "--programs tiles --configs 3 --rounds 2 --only "
    "matmul attention gravity histogram covariance",
    "tpu_perf.train": "--context-rounds 0 --configs-per-graph 32",
    "--folds": "--folds 2",
    "lm report": "--batch-sizes 16 --examples 8",
    "lm draft": "--tokens 200 --max-new-tokens 8",
    "reviews.csv": "--stages finetune",
}
MIRROR = "file:///no-mirror"


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


def series(system):
    pages = (ROOT / "docs" / folder / f"{name}.md" for folder in FOLDERS[system] for name in ORDER)
    return [ROOT / "README.md", *filter(PAGES.__contains__, pages)]


def released_series(system, released):
    names = {"tpu_perf": ["tpu_perf", "autotune"], "lm": ["lm_training", "lm"]}.get(
        system, [system]
    )
    return [released / "README.md", *(released / f"docs/{name}.md" for name in names)]


def system_of(line):
    return line[3] if line[2] == "skipnet" else "tpu_perf"


def tpu_perf(here, fixture):
    write_small_recipes(here)
    cached = here / "cache/downloads" / hashlib.sha256(MIRROR.encode()).hexdigest()[:8]
    shutil.copytree(fixture("demo"), cached)
    shutil.copytree(fixture("layout_run")["run"], here / "RUN")
    shutil.copy(fixture("tpugraphs") / "pb/module_tuning_data_layout.pb", here / "FILE.pb")


def lm(here, fixture):
    shutil.copytree(fixture("tiny_folder"), here / "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(fixture("short_sst2"), here / "glue")
    shutil.copy(fixture("toy_data"), here / "reviews.csv")
    (here / "prompts.txt").write_text("Name a river.\nName a metal.\n")


def vision(here, fixture):
    shutil.copytree(fixture("resnet_folder"), here / "microsoft/resnet-50")
    shutil.copytree(fixture("colours"), here / "flowers")
    shutil.copytree(here / "flowers/val/red", here / "more_photos")
    shutil.copy(here / "more_photos/0.png", here / "photo.jpg")


def essays(here, fixture):
    shutil.copytree(fixture("bert_folder"), here / "distilbert/distilbert-base-uncased")
    for seed, name in enumerate(["marked.csv", "marked_later.csv", "new.csv"]):
        path = write_essays(here / name, ["rivers"], 30, seed)
        path.write_text(path.read_text().replace("rivers", "3"))
    book = openpyxl.Workbook()
    for row in csv.reader((here / "marked.csv").read_text().splitlines()):
        book.active.append(row)
    book.save(here / "marked.xlsx")
    asap = fixture("asap_file")
    (here / "folds").symlink_to(asap.parent / "folds")
    (here / asap.name).write_bytes(b"\n".join(asap.read_bytes().split(b"\n")[:-1:40]))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    "prepare",
    [
        # Each runs beside its system's notebook, which compiles the same programs.
        pytest.param(prepare, marks=pytest.mark.xdist_group(prepare.__name__))
        for prepare in (tpu_perf, lm, vision, essays)
    ],
)
@pytest.mark.parametrize("docs", ["current", pytest.param("released", marks=pytest.mark.slow)])
def test_the_examples_run(prepare, docs, request, tmp_path, monkeypatch):
    pages = series(prepare.__name__)
    if docs == "released":
        pages = released_series(prepare.__name__, request.getfixturevalue("released"))
    prepare(tmp_path, request.getfixturevalue)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TPUGRAPHS_URL", MIRROR)
    monkeypatch.setattr(Position, "progress", lambda position, _: position.step / 2)
    names, commands = {}, 0
    for page in pages:
        for language, source in examples(page):
            if language == "python":
                exec(source, names)
                continue
            for text in re.findall(r"^python -m.*", source, re.M):
                line = shlex.split(text, comments=True)
                line += " ".join(flags for key, flags in SHORTER.items() if key in text).split()
                if system_of(line) == prepare.__name__:
                    monkeypatch.setattr(sys, "argv", line[2:])
                    runpy.run_module(line[2], run_name="__main__", alter_sys=True)
                    commands += 1
    assert names and commands > 2


def test_no_page_with_examples_is_left_out():
    # The trainers' tests start processes as hosts.md does.
    run = {ROOT / "docs/hosts.md"}.union(*map(series, FOLDERS))
    assert set(filter(examples, PAGES)) <= run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
