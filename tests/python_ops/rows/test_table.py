"""Tables as spreadsheets and scripts save them. The `csv` module and `str.join` write them here."""

import csv
import io
import random

import pytest

from python_ops.errors import BadData
from python_ops.rows.columns import Schema
from python_ops.rows.table import table_rows

SCHEMA = Schema(("video_filepath",), {"video_filepath", "duration", "text"}, {"duration"})
HEADER = "video_filepath,duration,text\n"
ROW = {"video_filepath": "a.mp4", "duration": "1.5", "text": "x"}
PIECES = ["a", "é", " ", '"', ",", ";", "\t", "\n", "\r\n", "\u2028"]


def read(text, usual=","):
    return list(table_rows(lambda: io.StringIO(text, newline=""), SCHEMA, usual))


def texts(*cells):
    rows = read("video_filepath\ttext\n" + "".join(f"a.mp4\t{cell}\n" for cell in cells))
    return [row if isinstance(row, str) else row["text"] for _, row in rows]


def durations(separator, cells):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows(
        [("video_filepath", "duration"), *(("a.mp4", cell) for cell in cells)]
    )
    return [float(row["duration"]) for _, row in read(file.getvalue())]


def random_rows(rng, pieces):
    names = rng.sample(list(ROW), 3)
    rows = (ROW | {"text": "".join(rng.choices(pieces, k=rng.randint(1, 5)))} for _ in range(4))
    return names, list(rows)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;\t")
def test_what_the_csv_module_writes_comes_back(separator, quoting):
    rng = random.Random(0)
    for _ in range(200):
        # A TSV cell may hold tabs or line ends, but not both.
        left_out = rng.choice(["\t", "\r\n"]) * (separator == "\t" and quoting != csv.QUOTE_ALL)
        names, rows = random_rows(rng, [piece for piece in PIECES if piece not in left_out])
        writer = csv.DictWriter(file := io.StringIO(), names, delimiter=separator, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
        assert [row for _, row in read(file.getvalue())] == rows


def test_texts_joined_by_tabs_keep_their_quotes():
    rng = random.Random(0)
    for _ in range(500):
        names, rows = random_rows(rng, ["a", "b c", '"a', 'b"', ", "])
        rows[rng.randrange(4)]["text"] = 'a 5" nail'
        rows = [row for row in rows if '""' not in row["text"]]
        lines = [names, *([row[name] for name in names] for row in rows)]
        assert read("\n".join(map("\t".join, lines))) == list(enumerate(rows, 2))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Wait," she said.', '"Go"', '"and', 'so on"', '"'], None),
        (['"a ""b"""', '"Go"', "x"], ['a "b"', "Go", "x"]),
        (['"a ""b"""', '"No," I said'], ['a "b"', '"No," I said']),
        (['"as, Excel"', "does"], ["as, Excel", "does"]),
        (['"a whole"', '"column"'], ["a whole", "column"]),
    ],
)
def test_the_rest_of_a_tsv_file_tells_what_quotes_mean(cells, expected):
    assert texts(*cells) == (expected or cells)


@pytest.mark.parametrize("others", [["x"], ['"a ""b"""', '5" nail']])
def test_quotes_that_could_mean_either_are_a_bad_row(others):
    first, *rest = texts('"Go"', *others)
    assert 'is ambiguous: the quotes of "Go"' in first and len(rest) == len(others)
    assert texts('"""Go"""', *others)[0] == '"Go"'


@pytest.mark.parametrize(
    "above",
    [
        "sep=,\r\n",
        "Clips,,\n,,\n",
        'The "best clips\n"of 2024\n',
        "Exported from,clips.xlsx\nclips.xlsx,,\nVersion,3,\n\n",
        "# columns: text, video_filepath\n# old.mp4,1,x\n",
        '"A title\nof two lines",,\n',
    ],
)
def test_lines_above_the_header_are_passed_over_but_counted(above):
    assert read(f"{above}{HEADER}a.mp4,1.5,x") == [(above.count("\n") + 2, ROW)]


@pytest.mark.parametrize(
    "table",
    [
        "sep=|\nvideo_filepath|duration|text\na.mp4|1.5|x",
        "Video File Path ; DURATION; Text\na.mp4; 1,5; x",
        "# video_filepath\tduration\ttext\t\t\na.mp4\t1.5\tx",
        '#,"Notes,\nif any",video_filepath,duration,text\n,,a.mp4,1.5,x\n,,,,\n',
    ],
)
def test_headers_as_people_write_them(table):
    assert [row for _, row in read(table)] == [ROW]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (f"Clips\na.mp4,1,x\n{HEADER}z.mp4,1,x", "line 2 looks like a row for 'a.mp4'"),
        ("a.mp4\nvideo_filepath\nz.mp4", "line 1 looks like a row"),
        ("Clips;\npath;name\na.mp4;x", "no column video_filepath.*line 2 split at ';'.*'name'"),
        ('video_filepath\ttext\na\t"x\nb\nc\ty"', "from line 2 to line 4"),
    ],
)
def test_a_table_that_would_lose_rows_is_refused(table, cause):
    with pytest.raises(BadData, match=cause):
        read(table)


@pytest.mark.parametrize(
    "table",
    [
        f"{HEADER}a.mp4,1,5,\nb.mp4,2,\n",
        "video_filepath,text,\na.mp4,yes, please,\nb.mp4,no,\n",
    ],
)
def test_an_empty_last_cell_does_not_hide_an_unquoted_comma(table):
    (_, shifted), (_, sound) = read(table)
    assert "has 4 cells, but the header has 3" in shifted and sound["video_filepath"] == "b.mp4"


@pytest.mark.parametrize(("last", "cells"), [("text", "hello, world"), ("duration", "1,5")])
def test_a_column_with_no_name_does_not_hide_an_unquoted_comma(last, cells):
    (_, cause), (_, row) = read(f"video_filepath,{last},\na.mp4,{cells}\nb.mp4,2,checked\n")
    assert "in a column with no name" in cause
    assert row == {"video_filepath": "b.mp4", last: "2"}


def test_separators_to_spare_at_the_end_of_a_row():
    assert [row for _, row in read(f"{HEADER}a.mp4,1.5,x,\na.mp4,1.5,x\n,,\n")] == [ROW, ROW]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("marks", [".", ",", ".,", ",.", ",\u202f", ".’"])
def test_numbers_in_any_language(separator, marks):
    rng, spelling = random.Random(0), str.maketrans({".": marks[0], ",": marks[1:]})
    values = [1.125, *(round(10 ** rng.uniform(-2, 7), rng.randint(1, 4)) for _ in range(99))]
    cells = [f"{value:,}".translate(spelling) for value in values]
    assert durations(separator, [*cells, f"1{marks[0]}5E-03", "7"]) == [*values, 0.0015, 7]


def test_the_separator_tells_the_mark_where_no_number_does():
    assert durations(";", ["1,125", "2"]) == durations(";", ["1.125", "2"]) == [1.125, 2]
    assert durations("\t", ["1.125", "2"]) == [1.125, 2]


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        ("\t", ["1,125", "2"]),
        (",", ["1,125", "2.5"]),
        (";", ["1.125", "2,5"]),
        (";", ["1,125", "2.125"]),
        (";", ["1.125", "2.5", "1.234,5"]),
    ],
)
def test_a_mark_that_could_be_for_thousands_is_refused(separator, cells):
    with pytest.raises(BadData, match="ambiguous: duration '1.125' on line 2 may be 1.125 or 1125"):
        durations(separator, cells)
