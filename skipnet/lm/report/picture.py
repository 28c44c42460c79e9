"""A picture of which layers each token used."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from runkit.errors import UserError
from runkit.storage.files import replacing
from runkit.storage.outputs import head_of, output_path
from skipnet.lm.decoding.results import Generation
from skipnet.transformer.loading.tokenizer import Tokenizer

MOST_LABELLED_TOKENS = 200
_COLOURS = {"ran": "#2b6cb0", "skipped": "#e8edf3"}
_CREATOR = "skipnet.lm picture of layers"
_CREATOR_FIELDS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
_LARGEST_PICTURE_BYTES = 10**8


def picture_path(out: str | Path, inputs: Iterable[str | Path | None] = ()) -> Path:
    """The path of a picture that may be written: a new file, or an earlier picture of layers."""
    if Path(out).suffix.lower() not in _CREATOR_FIELDS:
        raise UserError(f"{out}: not a picture's name; end it in .png, .svg or .pdf")
    return output_path(out, "a picture of layers", _is_picture, inputs=inputs)


def draw_layers(
    generation: Generation, tokenizer: Tokenizer, path: str | Path | None = None
) -> Figure:
    """Draw which layers ran, with a column for each new token and a row for each layer.

    Args:
        generation: What `generate` returned.
        tokenizer: The model's, for the tokens' labels.
        path: Where to save the figure, as .png, .svg or .pdf.

    Raises:
        UserError: If `path` is a file other than an earlier picture of layers.
    """
    path = None if path is None else picture_path(path)
    tokens, layers = generation.skipped.shape
    labelled = tokens <= MOST_LABELLED_TOKENS
    width = max(5, 1.5 + 0.17 * tokens) if labelled else 16
    figure = Figure(figsize=(width, 2.2 + 0.1 * layers), layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh(
        np.arange(tokens + 1) - 0.5,
        np.arange(layers + 1) - 0.5,
        generation.skipped.T,
        cmap=ListedColormap(list(_COLOURS.values())),
        vmin=0,
        vmax=1,
        edgecolors="white" if labelled else "none",
        linewidth=0.4,
    )
    if labelled:
        pieces = [tokenizer.decode([token]) or "<end>" for token in generation.token_ids]
        labels = [repr(piece)[1:-1] for piece in pieces]
        axes.set_xticks(range(tokens), labels, rotation=90, fontsize=8, parse_math=False)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(ylabel="layer", xlabel="new token (the first comes from the prompt's pass)")
    axes.set_title(f"{generation.skip_ratio:.0%} of layers skipped", loc="left")
    handles = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    axes.legend(handles=handles, ncols=2, frameon=False, loc="lower right", bbox_to_anchor=(1, 1))
    if path is not None:
        suffix = path.suffix.lower()
        with replacing(path) as partial:
            metadata = {_CREATOR_FIELDS[suffix]: _CREATOR}
            figure.savefig(partial, format=suffix[1:], dpi=120, metadata=metadata)
    return figure


def _is_picture(path: Path) -> bool:
    # A PDF names its creator near its end.
    return _CREATOR.encode() in head_of(path, _LARGEST_PICTURE_BYTES)
