"""Each system's libraries are an extra of the install. This names the one that is missing."""

from importlib.util import find_spec

from runkit.errors import UserError

_HUB_AND_PAGES = ("httpx2", "huggingface_hub", "jinja2")
_TEXT_AND_TABLES = ("python_calamine", "tokenizers", "xlrd")
MODULES = {
    "lm": (*_HUB_AND_PAGES, *_TEXT_AND_TABLES, "flatbuffers", "sacrebleu", "starlette", "uvicorn"),
    "vision": (*_HUB_AND_PAGES, "onnx", "onnxruntime", "PIL", "psutil"),
    "essays": (*_HUB_AND_PAGES, *_TEXT_AND_TABLES, "openpyxl"),
}


class MissingExtra(UserError, ImportError):
    """A system was imported without the libraries of its extra."""


def require(extra: str) -> None:
    if missing := [name for name in MODULES[extra] if find_spec(name) is None]:
        raise MissingExtra(
            f"skipnet.{extra} needs the extra '{extra}', for {', '.join(missing)}; run "
            f"pip install '.[{extra}]' in a clone, or pip install 'tpu-perf[{extra}] @ git+URL'"
        )
