"""A report as one HTML page, with its measurements beside it as JSON."""

import base64
import io
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import jinja2
from matplotlib.figure import Figure
from matplotlib.text import Text

from runkit.errors import UserError
from runkit.storage.files import read_json, replacing, write_json
from runkit.storage.outputs import head_of, output_path
from runkit.storage.paths import local_path

FORMAT_KEY, FORMAT = "skipnet_report", 1
GENERATOR_TAG = b'<meta name="generator" content="skipnet">'
# Reports from before the tag and the format key are known by their style sheet and their keys.
UNTAGGED_STYLE = b"body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto"
UNVERSIONED_KEYS = (
    {"task", "rows", "over_thresholds", "equal_speed"},
    {"images", "batch_size", "rows", "curves"},
    {"qwk", "prompts", "traits", "review_reasons"},
)


def page_path(
    out: str | Path, *, inputs: Iterable[str | Path | None] = (), run_files: Collection[str] = ()
) -> Path:
    """The path of a page that may be written, with its JSON. Call it before measuring anything.

    Args:
        out: What the user asked for.
        inputs: The files that the job reads.
        run_files: The names that this system's runs use, beyond those of every run.

    Raises:
        UserError: If either file would replace anything but an earlier report.
    """
    if (page := local_path(out)).suffix.lower() != ".html":
        raise UserError(f"{out}: give an --out that ends in .html")
    inputs = list(inputs)
    output_path(page, "a report's page", _is_page, inputs=inputs, run_files=run_files)
    try:
        beside = page.with_suffix(".json")
        output_path(beside, "a report's JSON", _is_report, inputs=inputs, run_files=run_files)
    except UserError as error:
        raise UserError(f"{error} (the JSON of {page.name} would go there)") from None
    return page


def write_page[R: Mapping[str, Any]](
    page: Path, template: str, report: R, figure: Figure, **more: Any
) -> R:
    """Writes the page and its JSON, and returns the report with `page` added. `template` is a
    path inside this package, and gets `report`, its keys, `figure` and `more`."""
    picture = io.BytesIO()
    # Users' names are text, also between dollar signs.
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    figure.savefig(picture, format="png", dpi=110)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    html = environment.get_template(template).render(
        report, report=report, figure=base64.b64encode(picture.getvalue()).decode(), **more
    )
    write_json(page.with_suffix(".json"), {FORMAT_KEY: FORMAT, **report})
    with replacing(page) as partial:
        partial.write_text(html, encoding="utf-8")
    return cast(R, {**report, "page": str(page)})


def _is_page(path: Path) -> bool:
    return any(mark in head_of(path) for mark in (GENERATOR_TAG, UNTAGGED_STYLE))


def _is_report(path: Path) -> bool:
    try:
        keys = read_json(path).keys()
    except UserError:
        return False
    return FORMAT_KEY in keys or any(keys >= known for known in UNVERSIONED_KEYS)
