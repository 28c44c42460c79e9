import json

import pytest
from matplotlib.figure import Figure

from runkit.errors import UserError
from skipnet.pages import page_path, write_page

UNTAGGED_PAGE = """<!doctype html>
<title>Compressed models</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
"""  # noqa: E501


def test_a_report_may_replace_an_earlier_one(tmp_path):
    page = page_path(tmp_path / "report.html")
    write_page(page, "page.html", {"score": 1}, Figure(figsize=(1, 1)))
    assert json.loads((tmp_path / "report.json").read_text()) == {"skipnet_report": 1, "score": 1}
    assert page_path(page) == page


@pytest.mark.parametrize(
    "keys",
    [
        "task metric rows over_thresholds equal_speed",
        "images batch_size rows curves",
        "qwk prompts column traits flagged review_reasons",
    ],
)
def test_a_report_may_replace_one_without_a_format(tmp_path, keys):
    (page := tmp_path / "report.html").write_text(UNTAGGED_PAGE)
    (tmp_path / "report.json").write_text(json.dumps(dict.fromkeys(keys.split())))
    assert page_path(page) == page


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.html", "<!doctype html><title>My page</title>"),
        ("mine.json", '{"rows": []}'),
        ("mine.json", '[{"essay": "Dear editor"}]'),
        ("mine.json", '{"id": 1}\n{"id": 2}\n'),
    ],
)
def test_other_pages_and_json_are_kept(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}: exists, and is not a report"):
        page_path(tmp_path / "mine.html")


@pytest.mark.parametrize("stem", ["run", "summary", "scorer"])
def test_the_json_replaces_no_file_of_a_run(tmp_path, stem):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(UserError, match=f"{stem}.json: is one of a run's own files"):
        page_path(tmp_path / f"{stem}.html", run_files={"scorer.json"})


def test_the_json_replaces_no_input(tmp_path):
    (data := tmp_path / "essays.json").write_text('{"skipnet_report": 1}')
    with pytest.raises(UserError, match=r"essays\.json: is an input"):
        page_path(tmp_path / "essays.html", inputs=iter([None, data]))


def test_a_url_is_refused():
    with pytest.raises(UserError, match="not supported"):
        page_path("ftp://localhost/report.html")
