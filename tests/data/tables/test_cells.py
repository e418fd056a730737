"""Quotes in a TSV file, JSON Lines and long cells give the cells that were meant."""

import csv
import json

import pandas as pd
import pytest

from fa_runner.data.tables.formats import Reading
from fa_runner.data.tables.read import read_table

PLAIN = [f"text number {n}" for n in range(12)]


@pytest.fixture
def cells(tmp_path):
    def read(content, name="t.tsv", **options):
        (tmp_path / name).write_text(content, encoding="utf-8")
        table = read_table(str(tmp_path / name), Reading(as_written=True, **options), ["label"])
        return table.as_written.to_dict("list")

    return read


def table(texts):
    return {"text": texts, "label": ["ab"[n % 2] for n in range(len(texts))]}


def joined(columns):
    return "".join("\t".join(row) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


@pytest.mark.parametrize(
    "odd",
    [
        ['"the tea was nice', 'the soup is bad"'],
        ['"very nice" tea'],
        ['"'],
        ['"Casablanca"'],
        ['"Well, well"', 'a 5" disk'],
        [' "opened'],
    ],
)
@pytest.mark.parametrize("title", ["", "Our reviews\n\n"])
def test_quotes_are_ordinary_where_every_line_has_its_tabs(cells, odd, title):
    columns = table(PLAIN[:3] + odd + PLAIN[3:])
    assert cells(title + joined(columns), header=title.count("\n")) == columns


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("odd", ['"very nice" tea', "two\nlines", "a\ttab", "ends in \\", "plain"])
def test_quotes_that_a_spreadsheet_has_put_are_taken_off(cells, quoting, odd):
    columns = table([*PLAIN, odd])
    assert cells(pd.DataFrame(columns).to_csv(sep="\t", index=False, quoting=quoting)) == columns


def test_quotes_as_r_writes_them(cells):
    content = '"text"\t"n"\t"label"\n"say \\"hi\\""\t1\t"a"\n"no"\tNA\t"b"\n'
    assert cells(content) == {"text": ['say "hi"', "no"], "n": ["1", "NA"], "label": ["a", "b"]}
    assert cells('"n"\t"label"\n1\t2\n3\t4\n5\t6\n') == {"n": list("135"), "label": list("246")}


def test_a_pair_of_quotes_is_an_empty_text_as_databases_write_it(cells):
    assert cells(joined(table([*PLAIN, '""']))) == table([*PLAIN, ""])


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("piece", ["word ", 'a "line", and\n'])
def test_a_long_cell_is_read_whole(cells, separator, piece):
    columns, limit = table([piece * 30_000, *PLAIN]), csv.field_size_limit()
    assert cells(pd.DataFrame(columns).to_csv(sep=separator, index=False)) == columns
    assert csv.field_size_limit() == limit


def test_json_lines_keep_their_values_as_written(cells):
    records = [
        {"id": 2**60 + 1, "label": ["p", "q"], "user": {"age": 30}, "text": "a\u2028b"},
        {"text": "half \ud83d", "label": [], "id": None, "ok": True},
    ]
    assert cells("\n\n".join(map(json.dumps, records)), "t.jsonl") == {
        "id": [str(2**60 + 1), ""],
        "label": ["p|q", ""],
        "user.age": ["30", ""],
        "text": ["a\u2028b", "half ?"],
        "ok": ["", "True"],
    }
