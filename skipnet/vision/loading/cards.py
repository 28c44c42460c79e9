"""A pretrained model's preprocessing and class names, from its own files or from the user."""

from pathlib import Path
from typing import Any, get_args

from runkit.errors import UserError
from runkit.settings import load_recipe, parse
from skipnet.hub import read_json
from skipnet.vision.card import Card, Interpolation, Preprocessing, placeholder, wordnet_ids

PREPROCESSOR = "preprocessor_config.json"
PRESETS = {
    "imagenet": Preprocessing(),
    "signed": Preprocessing(mean=(0.5,) * 3, std=(0.5,) * 3),
    "unit": Preprocessing(mean=(0,) * 3, std=(1,) * 3),
    "bytes": Preprocessing(mean=(0,) * 3, std=(1 / 255,) * 3),
}


def stated_preprocessing(name: str, size: int | None) -> Preprocessing:
    """A preset, for images of `size` if that is known, or a TOML file of the fields."""
    if (preset := PRESETS.get(name.lower())) is not None:
        return preset.at(size) if size else preset
    if not Path(name).expanduser().exists():
        raise UserError(f"--preprocessing {name}: give {', '.join(PRESETS)}, or a TOML file")
    return load_recipe(Preprocessing, name)


def preprocessing_in(folder: Path) -> Preprocessing | None:
    """As timm's config.json or transformers' ConvNextImageProcessor states it."""
    config, processor = read_json(folder / "config.json"), read_json(folder / PREPROCESSOR)
    try:
        if "pretrained_cfg" in config:
            return parse(Preprocessing, _of_timm(config), folder)
        return parse(Preprocessing, _of_transformers(processor), folder) if processor else None
    except (KeyError, TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise UserError(f"{folder}: bad preprocessing ({error!r}); restore its files") from None


def _of_timm(config: dict[str, Any]) -> dict[str, Any]:
    given = config["pretrained_cfg"]
    size = given["input_size"][-1]
    return {key: given[key] for key in ("interpolation", "mean", "std")} | {
        "size": size,
        "resize": int(size / given["crop_pct"]),
        "stretch": given.get("crop_mode") == "squash",
    }


def _of_transformers(given: dict[str, Any]) -> dict[str, Any]:
    """As its ConvNextImageProcessor reads the file."""
    size = given["size"] if isinstance(given["size"], int) else given["size"]["shortest_edge"]
    standardised, stretch = given.get("do_normalize", True), size >= 384
    return {
        "size": size,
        "resize": size if stretch else int(size / (given.get("crop_pct") or 0.875)),
        "stretch": stretch,
        "interpolation": get_args(Interpolation)[given.get("resample", 3)],
        "mean": given["image_mean"] if standardised else (0, 0, 0),
        "std": given["image_std"] if standardised else (1, 1, 1),
    }


def card_of(preprocessing: Preprocessing, config: dict[str, Any], outputs: int) -> Card:
    names = config.get("id2label") or dict(enumerate(config.get("label_names", ())))
    names = {str(index): str(name) for index, name in names.items()}
    first = names.get("0", "tench")
    imagenet = outputs == 1000 and first.startswith(("tench", "LABEL_", wordnet_ids()[0]))
    fallback = wordnet_ids() if imagenet else list(map(placeholder, range(outputs)))
    classes = tuple(names.get(str(index), name) for index, name in enumerate(fallback))
    return Card(preprocessing=preprocessing, classes=classes, imagenet=imagenet)
