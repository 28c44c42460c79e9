"""A picture of which layers each token used."""

from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from runkit.files import replacing
from skipnet.lm.results import Generation
from skipnet.transformer.tokenizer import Tokenizer

MOST_LABELLED_TOKENS = 200
_COLOURS = {"ran": "#2b6cb0", "skipped": "#e8edf3"}


def draw_layers(generation: Generation, tokenizer: Tokenizer, path: Path | None = None) -> Figure:
    """A column for each new token, and a row for each layer. Saved to `path`, if given."""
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
        with replacing(Path(path)) as partial:
            figure.savefig(partial, format=Path(path).suffix[1:].lower(), dpi=120)
    return figure
