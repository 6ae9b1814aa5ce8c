"""Bytes as text: in the encoding that their byte order mark (BOM) names, else in the one given."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

import webencodings

from python_ops import arguments
from python_ops.errors import BadData

UTF8 = "utf-8"
NOT_TEXT = (
    "is not UTF-8 text, nor in an encoding that was given: save the file as UTF-8, or name its "
    "encoding, such as encoding='cp1252'"
)
HAS_NUL = (
    "holds NUL characters, so it is not plain text. For UTF-16 without a BOM, give "
    "encoding='utf-16-le'; save a workbook or UTF-32 as text in UTF-8"
)


def checked_encoding(name: Any) -> str:
    """Python's own name for the option `encoding`, so that two spellings share one cached index."""
    try:
        "a".encode(name)  # `lookup` would also take codecs that are not for text, such as "hex".
    except (LookupError, TypeError, ValueError):
        arguments.refuse("encoding", name, "the name of a text encoding, such as 'cp1252'")
    return codecs.lookup(name).name


def decode_chunks(chunks: Iterable[bytes], encoding: str, errors: str) -> Iterator[str]:
    """`errors` is as in `bytes.decode`.

    A NUL in the first line shows that the file is no text. A later one may be damage to one line,
    and is left to the caller.
    """
    # By its label alone, webencodings would know only the encodings that browsers do.
    given = webencodings.Encoding(encoding, codecs.lookup(encoding))
    try:
        for number, text in enumerate(webencodings.iter_decode(chunks, given, errors)[0]):
            if number == 0:
                without_nul(text.partition("\n")[0])
            yield text
    except UnicodeError as error:
        raise BadData(f"{NOT_TEXT} ({error})") from None


def without_nul(text: str) -> str:
    if "\0" in text:
        raise BadData(HAS_NUL)
    return text
