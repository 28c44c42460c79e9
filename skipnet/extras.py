"""Each system's libraries are an extra of the install. This names the one that is missing."""

from importlib.util import find_spec

from runkit.errors import UserError

MODULES = {
    "lm": (
        "httpx2",
        "huggingface_hub",
        "jinja2",
        "python_calamine",
        "sacrebleu",
        "tokenizers",
        "xlrd",
    ),
    "vision": ("httpx2", "huggingface_hub", "jinja2", "onnx", "onnxruntime", "PIL", "psutil"),
    "essays": ("httpx2", "huggingface_hub", "jinja2", "python_calamine", "tokenizers", "xlrd"),
}


class MissingExtra(UserError, ImportError):
    pass


def require(extra: str) -> None:
    if missing := [name for name in MODULES[extra] if find_spec(name) is None]:
        raise MissingExtra(
            f"skipnet.{extra} needs the extra '{extra}', for {', '.join(missing)}; run "
            f"pip install '.[{extra}]' in a clone, or pip install 'tpu-perf[{extra}] @ git+URL'"
        )
