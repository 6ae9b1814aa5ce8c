"""Bytes as text, and paths as other systems spell them."""

import os
import subprocess
import sys
import unicodedata

import pytest

from python_ops.errors import BadData
from python_ops.storage.lines import decode_line, decode_text, text_lines
from python_ops.storage.paths import expand, resolve
from python_ops.storage.spellings import why_missing
from python_ops.storage.text import checked_encoding

TEXT = "°±\r\n\n§ x"


def lines(content, size, encoding="utf-8"):
    runs = text_lines((content[n : n + size] for n in range(0, len(content), size)), encoding)
    return [line for _, run in runs for line in run]


@pytest.mark.parametrize("size", [1, 3, 99])
@pytest.mark.parametrize("saved", ["utf-8", "utf-16-le", "utf-16-be", "cp1252", "cp932"])
def test_a_bom_wins_and_else_the_encoding_given(saved, size):
    files = [(TEXT.encode(saved), saved)]
    if saved.startswith("utf"):
        files.append((f"\ufeff{TEXT}".encode(saved), "cp1251"))
    for content, given in files:
        assert decode_text(content, given) == TEXT
        assert list(map(decode_line, lines(content, size, given))) == ["°±", "§ x"]


@pytest.mark.parametrize(
    "content", [TEXT.encode("utf-16-le"), TEXT.encode("utf-32"), b"text\0\0\0\n"]
)
def test_text_with_nuls_is_refused(content):
    with pytest.raises(BadData, match="NUL.*encoding="):
        lines(content, 99)


def test_nuls_further_on_spoil_only_their_line():
    first, damaged, last = lines(b"a\nb\0\0\nc", 99)
    assert (decode_line(first), decode_line(last)) == ("a", "c")
    for decode, content in (decode_line, damaged), (decode_text, b"a\nb\0"):
        with pytest.raises(BadData, match="NUL"):
            decode(content)


def test_no_encoding_is_guessed():
    bad, good = lines(TEXT.encode("cp1252")[:-3] + b"x", 99)
    assert decode_line(good) == "x"
    for decode in decode_line, decode_text:
        with pytest.raises(BadData, match="not UTF-8.*encoding='cp1252'"):
            decode(bad)


@pytest.mark.parametrize("name", ["ansi", "hex", "", None, 1252])
def test_an_encoding_that_python_lacks_is_refused(name):
    with pytest.raises(ValueError, match="encoding=.* is not allowed"):
        checked_encoding(name)


def nfd(text):
    return unicodedata.normalize("NFD", text)


@pytest.fixture
def folder(tmp_path):
    for name in "clips/a.mp4", f"é/{nfd('ü b')}.mp4", "x\\y.mp4", "x/y.mp4", "x/ab", "x/AB":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("clips\\a.mp4", "clips/a.mp4"),
        (".\\x\\..\\Clips\\\\A.MP4 ", "clips/a.mp4"),
        ("{}/clips\\a.mp4", "clips/a.mp4"),
        ("x\\y.mp4", "x\\y.mp4"),
        (f"{nfd('é')}/ü b.mp4", f"é/{nfd('ü b')}.mp4"),
        ("{}/É\\Ü b.mp4", f"é/{nfd('ü b')}.mp4"),
        ("file://{}/%C3%A9/%C3%BC%20b.mp4", f"é/{nfd('ü b')}.mp4"),
    ],
)
def test_a_path_is_found_however_it_is_spelled(folder, monkeypatch, written, stored):
    written = written.format(folder)
    assert (folder / stored).samefile(resolve(written, f"{folder}/m.csv", "/"))
    assert (folder / stored).samefile(resolve(written, "/none/m.csv", str(folder)))
    monkeypatch.chdir(folder)
    assert (folder / stored).samefile(*expand("data", written))


def test_accents_under_an_ascii_locale(folder):
    found = ascii(("é/ü b.mp4", f"{folder}/m.csv", "/"))
    program = f"from python_ops.storage.paths import resolve; open(resolve(*{found}))"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | locale).returncode == 0


def test_patterns_and_urls_with_backslashes(folder):
    assert expand("data", f"{folder}/{nfd('é')}\\*.mp4") == [f"{folder}/é/{nfd('ü b')}.mp4"]
    assert resolve(".\\clips\\a.mp4", "s3://data/m.csv", "/") == "s3://data/clips/a.mp4"


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("clips/A.mp4", "/clips/a.mp4"),
        ("x\\Ab", "/x/AB or /"),
        ("C:\\clips\\a.mp4", "Windows"),
        ("\\\\host\\clips\\a.mp4", "Windows"),
        ("file:///C:/clips/a.mp4", "Windows"),
    ],
)
def test_another_file_is_never_taken_but_the_cause_is_named(folder, written, cause):
    path = resolve(written, f"{folder}/m.csv", str(folder))
    assert not (folder / path).exists() and cause in why_missing(path)
