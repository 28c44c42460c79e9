"""Translations: a file for each language, as plain lines or as IWSLT's XML."""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from runkit.errors import UserError
from runkit.storage.files import read_text
from skipnet.tables import Row

# train.de, generaltest2023.en-de.src.en, generaltest2023.en-de.ref.refA.de, dev2010.en-de.de.xml
_NAME = re.compile(
    r"(?P<stem>.+?)(?P<role>\.src|\.ref\.refA)?\.(?P<language>[a-z]{2})(\.xml)?", re.I
)


def read_parallel(
    path: Path, languages: tuple[str, str], split_words: tuple[str, ...]
) -> list[Row]:
    """`path` is one of the two files, their common stem, or a folder that holds them."""
    files = _pair(path, languages, split_words)
    sources, targets = map(_segments, files)
    if len(sources) != len(targets):
        raise UserError(
            f"{files[0]}: has {len(sources):,} lines but {files[1].name} has {len(targets):,}; "
            "give files that match line by line"
        )
    return [
        Row(f"{files[0]} and {files[1].name}, line {number}", {"source": source, "target": target})
        for number, (source, target) in enumerate(zip(sources, targets, strict=True), 1)
        if source or target
    ]


def _pair(path: Path, languages: tuple[str, str], split_words: tuple[str, ...]) -> list[Path]:
    folder = path if path.is_dir() else path.parent
    by_stem: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in sorted(folder.iterdir()) if folder.is_dir() else []:
        name = _NAME.fullmatch(file.name)
        # A WMT test set is for one direction only.
        if name and (name["role"], name["language"]) != (".src", languages[1]):
            by_stem[name["stem"]][name["language"].lower()] = file
    pairs = {
        stem: [files[language] for language in languages]
        for stem, files in by_stem.items()
        if set(languages) <= files.keys()
    }
    if path.is_dir():
        by_word = ([stem for stem in pairs if word in stem.lower()] for word in split_words)
        stems = next(filter(None, by_word), [])
    else:
        stems = [stem for stem, files in pairs.items() if stem == path.name or path in files]
    if len(stems) != 1:
        choices = ", ".join(str(folder / stem) for stem in stems or pairs) or "none here"
        raise UserError(
            f"{path}: does not name one pair of .{languages[0]} and .{languages[1]} files; "
            f"give their common stem ({choices})"
        )
    return pairs[stems[0]]


def _segments(path: Path) -> list[str]:
    text = read_text(path)
    if path.suffix.lower() != ".xml":
        # splitlines() would also break at separators that occur inside sentences.
        return [line.strip() for line in text.rstrip().split("\n")]
    try:
        return ["".join(seg.itertext()).strip() for seg in ElementTree.fromstring(text).iter("seg")]
    except ElementTree.ParseError as error:
        raise UserError(f"{path}: not XML: {error}") from None
