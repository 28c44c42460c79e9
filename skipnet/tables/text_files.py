"""The text of a table's file. A byte that is not UTF-8 never changes how another is read."""

import codecs
import io
import re
from pathlib import Path

from runkit.errors import UserError
from runkit.storage.files import within_limit

_ESCAPED = "surrogateescape"
_AFTER_A_LETTER = re.compile(r"(?<=[A-Za-z\udcc0-\udcff])[^\0-\x7f\udc80-\udcff]+(?![a-z])")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# In Windows-1252, a word's last letter and its punctuation (ß“ or é…”) can pass for UTF-8.
_LETTER_AND_PUNCTUATION = re.compile(
    rb"[\xc9\xd3\xdf\xe1\xe8\xe9][\x85\x91-\x94\x96\x97\xa0\xab\xbb]+"
)


def read_utf8(path: Path) -> str:
    text = within_limit(path).read_text(encoding="utf-8-sig", errors=_ESCAPED)
    if stray := _STRAY_BYTE.search(text):
        line = 1 + text.count("\n", 0, stray.start())
        raise UserError(f"{path}, line {line}: not UTF-8; save it as UTF-8")
    return text


def read_utf8_or_windows(path: Path) -> str:
    """Also takes what Excel saves: UTF-16, and Windows-1252, which ASAP mixes with UTF-8."""
    stored = within_limit(path).read_bytes()
    is_utf16 = stored.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = stored.decode("utf-16") if is_utf16 else stored.decode("utf-8-sig", _ESCAPED)
    except UnicodeError as error:
        raise UserError(f"{path}: not text ({error}); save it as UTF-8") from None
    if _STRAY_BYTE.search(text):
        # Only Excel's "CSV (Macintosh)" ends its lines with a bare carriage return.
        encoding = "mac_roman" if "\r" in text and "\n" not in text else "cp1252"
        text = "".join(_repaired(line, encoding) for line in io.StringIO(text, newline=None))
    return io.StringIO(text, newline=None).read()


def _repaired(line: str, encoding: str) -> str:
    """A line that is all UTF-8 stays as it is."""

    def character(stray: re.Match[str]) -> str:
        # Python leaves five bytes undefined, which Windows reads as control characters.
        byte = stray[0].encode(errors=_ESCAPED)
        return byte.decode(encoding, "ignore") or byte.decode("latin-1")

    def word_end(run: re.Match[str]) -> str:
        stored = run[0].encode(errors=_ESCAPED)
        return stored.decode(encoding) if _LETTER_AND_PUNCTUATION.fullmatch(stored) else run[0]

    if not _STRAY_BYTE.search(line):
        return line
    return _STRAY_BYTE.sub(character, _AFTER_A_LETTER.sub(word_end, line))
