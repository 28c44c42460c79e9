"""A spreadsheet's number as its cell shows it, unless that would change what it says.

An id keeps its leading zeros, prefix and dashes. A mark is never rounded, and gains no unit.
"""

import functools
import itertools
import re
from decimal import Decimal

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|.', re.DOTALL | re.IGNORECASE)
_PLACEHOLDERS = ("0", "#", "?")
_SCALING = re.compile(r"%|[eE][+-]|\?/|,(?![0#?])")
"""A percentage, an exponent, a fraction, or a comma that divides by a thousand."""
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_HOLDS_IF = {"<": {-1}, "<=": {-1, 0}, "=": {0}, "<>": {-1, 1}, ">=": {0, 1}, ">": {1}}


def in_full(value: float) -> str:
    """With no exponent. A fraction has a spreadsheet's 15 digits."""
    digits = repr(value) if float(value).is_integer() else f"{value:.15g}"
    return f"{Decimal(digits).normalize():f}"


def is_digit_mask(code: str) -> bool:
    return bool(_sections(code))


def formatted(value: float, code: str) -> str:
    """By a number format such as 0000, 000-00-0000, "S"00000 or 0.00."""
    plain = in_full(value)
    tokens = next((section for section in _sections(code) if _applies(section, value)), [])
    if value < 0 or not set(tokens) & set(_PLACEHOLDERS):
        return plain
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole, _, fraction = plain.partition(".")
    before, after = tokens[:point], tokens[point + 1 :]
    if len(fraction) > sum(token in _PLACEHOLDERS for token in after):
        return plain
    if "," in before:
        whole = f"{int(whole):,}"
    # The whole part fills its mask from the right, and the fraction from the left.
    shown = "".join(reversed(_filled(before[::-1], whole.lstrip("0")[::-1])))
    if decimals := "".join(_filled(after, fraction)):
        shown += "." * decimals[0].isdigit() + decimals
    return _without_unit(shown.strip(), plain)


def as_displayed(value: float, text: str) -> str:
    """The text that the file stores for a cell, if all of the number is in it."""
    plain, text = in_full(value), text.strip()
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return text if float(text) == value else plain
    has_digits = plain in re.sub(r"\D", "", text) and not re.search(r"\dE[+-]\d", text)
    return _without_unit(text, plain) if has_digits else plain


def _without_unit(shown: str, plain: str) -> str:
    """3 pts and 3/6 are marks, but 12-345 and 12b are ids."""
    number = re.match(r"(0|[1-9]\d*)(\.\d+)?(?=[\s/%])", shown)
    return plain if not shown or (number and float(number[0]) == float(plain)) else shown


@functools.lru_cache(256)
def _sections(code: str) -> list[list[str]]:
    """The tokens between semicolons. Nothing if the format does more than set out digits."""
    tokens = ["#" if x.lower() == "general" and x != code else x for x in _TOKEN.findall(code)]
    unquoted = "".join(token for token in tokens if len(token) == 1)
    if _SCALING.search(unquoted) or not set(tokens) & set(_PLACEHOLDERS):
        return []
    return [list(own) for ends, own in itertools.groupby(tokens, ";".__eq__) if not ends]


def _applies(section: list[str], value: float) -> bool:
    """Excel's own formats for phone numbers and postcodes choose a section by size."""
    conditions = filter(None, map(_CONDITION.fullmatch, section))
    return all((value > float(c[2])) - (value < float(c[2])) in _HOLDS_IF[c[1]] for c in conditions)


def _filled(tokens: list[str], digits: str) -> list[str]:
    """Each placeholder takes a digit, and the last takes all that are left."""
    pieces, left = [], list(digits)
    places = sum(token in _PLACEHOLDERS for token in tokens)
    for token in tokens:
        if token in _PLACEHOLDERS:
            places -= 1
            taken, left = (left[:1], left[1:]) if places else (left, [])
            pieces += taken or ["0"] * (token == "0")
        elif token[0] not in "[_*,":  # Colours, padding and the thousands mark.
            pieces.append(token[1:] if token[0] == "\\" else token.strip('"'))
    return pieces
