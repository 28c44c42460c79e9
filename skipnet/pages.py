"""A report as one HTML page, with its measurements beside it as JSON."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from matplotlib.text import Text

from runkit.errors import UserError
from runkit.files import replacing, write_json
from runkit.rundir import Record


def page_path(out: str | Path) -> Path:
    """Checked before anything is measured."""
    if (page := Path(out)).suffix.lower() != ".html":
        raise UserError(f"{out}: give an --out that ends in .html")
    return page


def write_page(page: Path, template: str, report: Record, figure: Figure) -> Record:
    """`template` is a path inside this package. It gets `report`, its keys, and `figure`."""
    picture = io.BytesIO()
    # Users' names are text, also between dollar signs.
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    figure.savefig(picture, format="png", dpi=110)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    html = environment.get_template(template).render(
        report, report=report, figure=base64.b64encode(picture.getvalue()).decode()
    )
    write_json(page.with_suffix(".json"), report)
    with replacing(page) as partial:
        partial.write_text(html, encoding="utf-8")
    return report | {"page": str(page)}
