"""English text as it is spoken: numbers, money, times and abbreviations in words."""

import re
import string
from collections.abc import Collection
from functools import cache, lru_cache
from typing import Any

from anyascii import anyascii

_ABBREVIATIONS = {
    "mr": "mister", "mrs": "missus", "ms": "miss", "dr": "doctor", "drs": "doctors",
    "messrs": "messieurs", "st": "saint", "co": "company", "jr": "junior", "sr": "senior",
    "rev": "reverend", "hon": "honorable", "sgt": "sergeant", "capt": "captain", "maj": "major",
    "col": "colonel", "lt": "lieutenant", "gen": "general", "prof": "professor", "lb": "pounds",
    "rep": "representative", "ave": "avenue", "etc": "et cetera",
    "jan": "january", "feb": "february", "mar": "march", "apr": "april", "jun": "june",
    "jul": "july", "aug": "august", "sep": "september", "oct": "october", "nov": "november",
    "dec": "december",
}  # fmt: skip
_ABBREVIATION = re.compile(rf"(?<![\w'])({'|'.join(_ABBREVIATIONS)})\.")
_SYMBOLS = {"+": " plus ", "&": " and ", "%": " percent "}
_WHOLE = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = re.compile(
    rf"""\$\ ?(?P<dollars>{_WHOLE}|(?=\.\d))(?:\.(?P<cents>\d+))?
            (?:\ (?P<scale>thousand|[mb]illion|trillion)\b)?
      | (?P<hours>[01]?\d|2[0-4]):(?P<minutes>[0-5]\d)(?!\d)
      | (?P<ordinal>{_WHOLE})(?:st|nd|rd|th)\b
      | (?P<plural>\d*0)'?s\b
      | (?P<whole>{_WHOLE})(?:\.(?P<fraction>\d+))?""",
    re.VERBOSE | re.ASCII,
)
_LONGEST_NAMED = 33  # digits; longer numbers have no name


def normalize(text: str, labels: Collection[str]) -> str:
    """Lower-case ASCII words, with the punctuation that is in `labels`."""
    text = spell_numbers(anyascii(text).lower())
    text = _ABBREVIATION.sub(lambda match: _ABBREVIATIONS[match[1]] + " ", text)
    table = {mark: " " for mark in string.punctuation if mark not in labels} | _SYMBOLS
    return " ".join(text.translate(str.maketrans(table)).split())


def spell_numbers(text: str) -> str:
    """Lower-case text with its digits in words, set off from neighbouring letters."""

    def spaced(match: re.Match[str]) -> str:
        before, after = text[: match.start()][-1:], text[match.end() :][:1]
        return " " * before.isalnum() + _spell(match) + " " * after.isalpha()

    return _NUMBER.sub(spaced, text)


def _spell(match: re.Match[str]) -> str:
    if match["dollars"] is not None:
        return _money(match["dollars"] or "0", match["cents"], match["scale"])
    if match["hours"]:
        minutes = "" if match["minutes"] == "00" else " " + _cardinal(match["minutes"])
        return _cardinal(match["hours"]) + minutes
    if match["ordinal"]:
        return _inflect().ordinal(_cardinal(match["ordinal"]))
    if match["plural"]:
        return re.sub("y$", "ie", _cardinal(match["plural"])) + "s"
    return _decimal(match["whole"], match["fraction"])


def _money(dollars: str, cents: str | None, scale: str | None) -> str:
    if scale or (cents and len(cents) > 2):
        return " ".join(filter(None, [_decimal(dollars, cents), scale, "dollars"]))
    amounts = {"dollar": _cardinal(dollars), "cent": _cardinal((cents or "").ljust(2, "0"))}
    said = [f"{n} {unit}{'s' * (n != 'one')}" for unit, n in amounts.items() if n != "zero"]
    return " and ".join(said) or "zero dollars"


def _decimal(whole: str, fraction: str | None) -> str:
    return " ".join([_cardinal(whole), *(["point", *map(_cardinal, fraction)] if fraction else [])])


@lru_cache(4096)
def _cardinal(digits: str) -> str:
    digits = digits.replace(",", "")
    if len(digits) > _LONGEST_NAMED:
        return " ".join(map(_cardinal, digits))
    return _inflect().number_to_words(int(digits)).replace(",", "").replace("-", " ")


@cache
def _inflect() -> Any:
    import inflect  # It takes a second to load, and most transcripts hold no digit.

    return inflect.engine()
