"""Tables as people save them."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

from fa_runner import SetupError
from fa_runner.data import csv

HEADER = ["id", "Mass", "site", "remark", "Kind"]
ROWS = [
    [str(n + 1), "" if n == 3 else f"{n * n}.5", ["né", "sud", "NA"][n % 3], f"n{n}", "ab"[n % 2]]
    for n in range(30)
]


def lines(rows=(HEADER, *ROWS), separator=",", quote=""):
    return "".join(separator.join(quote + cell + quote for cell in row) + "\n" for row in rows)


CLEAN = lines()


@pytest.fixture
def read(tmp_path):
    def saved(text=CLEAN, target="kind", name="t.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return csv(str(tmp_path / name), target, **options)

    return saved


def tensors(source):
    return source.digest, [part.digest() for part in (source.train, source.val, source.test)]


def test_gaps_and_scales_come_from_the_training_rows_alone(read):
    raw, source = read(standardize=False), read()
    masses = raw.train.inputs[:, 0].double().numpy()
    known = [mass for mass in masses if mass in [n * n + 0.5 for n in range(30) if n != 3]]
    every = torch.cat([raw.train.inputs, raw.val.inputs, raw.test.inputs])[:, 0].tolist()
    assert sorted(every) == sorted([n * n + 0.5 for n in range(30) if n != 3] + [fill(source)])
    assert fill(source) == pytest.approx(np.median(known))
    expected = (raw.test.inputs[:, 0] - masses.mean()) / masses.std()
    assert torch.allclose(source.test.inputs[:, 0], expected.float(), atol=1e-6)
    for inputs, target in zip(raw.test.inputs, raw.test.targets, strict=True):
        if inputs[0] != fill(source):
            n = int(inputs[0] ** 0.5)
            assert (inputs[1:].tolist(), target) == (np.eye(3)[(n + 1) % 3].tolist(), n % 2)


def fill(source):
    return source.encoding["columns"][0]["fill"]


def test_it_says_how_each_column_was_taken(read):
    assert read().notes[1:] == [
        "Numbers: Mass (gaps filled: 1)",
        "Categories: site (3)",
        "Left out: id (an identifier), remark (free text or an identifier)",
        "Target: Kind, as classes",
    ]
    assert read(keep=["ID"], drop="site").notes[1] == "Numbers: id, Mass (gaps filled: 1)"
    assert "'Sud' and 'sud'" in read(CLEAN.replace("sud", "Sud", 1)).notes[-2]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (lines(separator=";"), {}),
        (lines(separator="\t"), {}),
        (lines(separator=", ", quote='"'), {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", ",\n\n,,,,,\n"), {}),
        (CLEAN.replace("né", "ne\u0301", 1), {}),
        ("Field notes, 2020\n\n" + CLEAN + "Source: our own\n", {}),
        ("a,b,c,d\n" + CLEAN, {"header": 1}),
        (lines([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]), {}),
        (lines(separator=";").replace(".", ","), {}),
        (lines(ROWS), {"header": False, "target": 4}),
        (CLEAN.encode("cp1252"), {}),
        (lines(separator="\t").encode("utf-16"), {}),
        (gzip.compress(CLEAN.encode()), {"name": "t.csv.gz"}),
        (bz2.compress(CLEAN.encode("cp1252")), {"name": "t.csv.bz2"}),
        (CLEAN.replace("4,,", "4,#DIV/0!,"), {}),
        (CLEAN.replace("4,,", "4,-200,"), {"missing": [-200]}),
        (CLEAN.replace(".5,", ".5 kg,"), {}),
        (CLEAN + "Total,8560.5,,,a\n", {}),
        (CLEAN + ",8560.5,,,a\n", {}),
        (CLEAN + "31,2.5,sud,n31,\n", {}),
    ],
    ids=range(21),
)
def test_other_ways_to_save_it_give_the_same(read, text, options):
    assert tensors(read(text, **options)) == tensors(read())


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("4,,", "4,-99999,"), {}, r"dataset.missing=\{Mass:\[-99999\]\}"),
        (CLEAN.replace("sud", "Total"), {}, "'Total' in the column 'site'"),
        (CLEAN.replace(".", ","), {}, "line 2 has more than 5 cells"),
        (lines(ROWS), {}, "dataset.header=false"),
        (lines(ROWS), {"target": 4}, "dataset.header=false"),
        ("a,b,c,d\n" + CLEAN, {}, "dataset.header=1"),
        (CLEAN.replace("25.5", "about 25", 1), {}, "'Mass'.*line 7 has 'about 25'"),
        (CLEAN.replace(".5,", ".5 kg,").replace("25.5 kg", "25 g"), {}, "one unit, but line 7"),
        (CLEAN.replace("remark", "site"), {}, "two columns named 'site'"),
        (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "dataset.encoding"),
        (CLEAN, {"name": "t.ods"}, "OpenDocument format"),
        (CLEAN, {"name": "t.xlsx"}, "Cannot read"),
        (gzip.compress(CLEAN.encode())[:99], {"name": "t.csv.gz"}, "Cannot read"),
        (gzip.compress(bytes(2**23)), {"name": "t.gz", "max_bytes": 2**22}, "once unpacked"),
        (CLEAN, {"target": "kinds"}, "Did you mean 'Kind'"),
        (CLEAN, {"target": "remark"}, "30 different texts"),
        (CLEAN, {"max_bytes": 9999}, "limits.memory_mb"),
        ("", {}, "no table"),
        (CLEAN, {"heder": 0}, "Unknown option dataset.heder. Did you mean 'header'"),
        ('{"a": 1}\n\n{"a": 2', {"name": "t.jsonl"}, "line 3 is not one whole object"),
        ('[{"a": 1}, {"a": 2}]', {"name": "t.json"}, "not in the JSON Lines format"),
        ('{"a":' * 9999, {"name": "t.jsonl"}, "line 1 is not one whole object"),
        (CLEAN, {"name": "t.zip"}, "Cannot read"),
        (CLEAN, {"name": "t.tar"}, "Cannot read"),
    ],
    ids=range(24),
)
def test_what_is_unclear_is_explained(read, text, options, message):
    with pytest.raises(SetupError, match=message):
        read(text, **options)


def test_several_labels_from_columns_or_from_lists(read):
    flags = [(n % 2, n % 3 == 0) for n in range(30)]
    rows = [
        [f"{n}.5", str(a), str(b), "|".join("p" * a + "q" * b)] for n, (a, b) in enumerate(flags)
    ]
    text = lines([["x", "p", "q", "tags"], *rows])
    for options in (
        {"target": ["p", "q"], "drop": "tags"},
        {"target": "tags", "task": "multilabel", "drop": [1, 2]},
    ):
        source = read(text, standardize=False, **options)
        assert source.classes == ["p", "q"]
        expected = [list(flags[int(x)]) for x in source.train.inputs[:, 0]]
        assert source.train.targets.tolist() == expected


def with_remarks(remarks):
    return lines([HEADER, *([*r[:3], cell, r[4]] for r, cell in zip(ROWS, remarks, strict=True))])


@pytest.mark.parametrize(
    ("quotes", "message"),
    [
        ({3: '"', 20: '"'}, "line 5 is not closed until line 22"),
        ({3: '"', 4: '"'}, "line 5 is not closed until line 6"),
        ({3: '"big', 20: '5"'}, "line 5 is not closed until line 22"),
        ({3: '"'}, "must be closed"),
    ],
)
def test_a_stray_quote_swallows_no_rows(read, quotes, message):
    with pytest.raises(SetupError, match=message):
        read(with_remarks([quotes.get(n, f"n{n}") for n in range(30)]))


def test_a_paragraph_in_quotes_is_one_cell(read):
    source = read(CLEAN.replace(",n3,", ',"wet, cold\nand late",'))
    assert tensors(source) == tensors(read())
    assert "Quotes join several lines into one row (lines 5 to 6)" in source.notes


def remarks_as_read(read, remarks, **options):
    """The values of that column, in the order of the rows."""
    source = read(with_remarks(remarks), standardize=False, keep=["id", "remark"], **options)
    inputs = torch.cat([part.inputs for part in (source.train, source.val, source.test)])
    return inputs[inputs[:, 0].argsort(), -1].tolist()


@pytest.mark.parametrize("form", ["{} g", "{}kg", "{} °C", "{} m²", "USD {}", "${}M", "{}%"])
def test_amounts_in_one_unit_are_numbers(read, form):
    remarks = [form.format(100 + n % 12) for n in range(30)]
    assert remarks_as_read(read, remarks) == [100 + n % 12 for n in range(30)]
    assert read(with_remarks(remarks), "remark").classes is None


@pytest.mark.parametrize("mark", [",", "'", " ", "\u202f"])
def test_grouped_thousands(read, mark):
    amounts = [-2500, *(950 * n for n in range(-1, 28))]
    written = ['"(2,500)"', *(f'"{n:,}"' for n in amounts[1:])]
    assert remarks_as_read(read, [cell.replace(",", mark) for cell in written]) == amounts


def test_a_point_that_may_group_thousands_is_asked_about(read):
    written = [f"{950 * n:,}".replace(",", ".") for n in range(30)]
    with pytest.raises(SetupError, match=r"'1\.900' on line 4 may have decimals or grouped"):
        read(with_remarks(written))
    for setting in ({"decimal": "comma"}, {"thousands": "point"}):
        assert remarks_as_read(read, written, **setting) == [950 * n for n in range(30)]
    with pytest.raises(SetupError, match="must differ"):
        read(with_remarks(written), decimal="comma", thousands="comma")
    assert remarks_as_read(read, written, decimal="point")[2] == pytest.approx(1.9)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%d %b %Y", '"%B %d, %Y"', "%Y/%m/%d"]
)
@pytest.mark.parametrize(("clock", "hours"), [("", 0), (" 18:00", 18)])
def test_dates_are_days(read, form, clock, hours):
    days = pd.date_range("2020-01-01", periods=30, freq="5D")
    written = days.strftime(form.replace('Y"', f'Y{clock}"') if '"' in form else form + clock)
    assert remarks_as_read(read, written) == [18262 + 5 * n + hours / 24 for n in range(30)]


def test_dates_that_may_start_with_the_day_or_the_month_are_asked_about(read):
    written = [f"0{n % 9 + 1}/02/2020" for n in range(30)]
    with pytest.raises(SetupError, match=r"dataset\.day_first"):
        read(with_remarks(written))
    assert remarks_as_read(read, written, day_first=True)[:2] == [18293, 18294]
    assert remarks_as_read(read, written, day_first=False)[:2] == [18263, 18294]


def test_codes_that_start_with_a_number_are_categories(read):
    rows = [[f"{n}.5", f"{2000 + n % 12}{'AB'[n % 2]}x", "ab"[n % 2]] for n in range(60)]
    assert (
        len(read(lines([["x", "code", "kind"], *rows])).encoding["columns"][1]["categories"]) == 12
    )


def frame():
    table = pd.read_csv(io.StringIO(CLEAN)).fillna({"site": "far east", "Mass": 1.25})
    return table.rename(columns={"Mass": "Wet mass"}).assign(day=pd.date_range("2020", periods=30))


def zipped(table, names=("t.csv",)):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(name, table.to_csv(index=False))
    return content.getvalue()


def tarred(table):
    content = io.BytesIO()
    table.to_csv(content, index=False, compression={"method": "tar", "archive_name": "t.csv"})
    return gzip.compress(content.getvalue())


def workbook(table, sheets=("first",)):
    content = io.BytesIO()
    with pd.ExcelWriter(content) as writer:
        for sheet in sheets:
            table.to_excel(writer, sheet_name=sheet, index=False)
    return content.getvalue()


SAVED = {
    "t.xlsx": workbook,
    "t.parquet": lambda table: table.set_index("id").to_parquet(),
    "t.zip": zipped,
    "t.tar.gz": tarred,
    "t[1].csv.xz": lambda table: lzma.compress(table.to_csv(index=False).encode()),
    "t.jsonl": lambda table: table.to_json(orient="records", lines=True, date_format="iso"),
    "t.json.gz": lambda table: gzip.compress(SAVED["t.jsonl"](table).encode()),
    "aligned.txt": lambda table: table.to_string(index=False),
    "left.txt": lambda table: "\n".join(
        "".join(f"{cell:12}" for cell in line.split(",")).rstrip()
        for line in table.to_csv(index=False).splitlines()
    ),
    "spaced.data": lambda table: table.to_csv(index=False, sep=" "),
}


@pytest.mark.parametrize("name", SAVED)
def test_other_formats_give_the_same(read, name):
    source = read(SAVED[name](frame()), name=name)
    assert tensors(source) == tensors(read(frame().to_csv(index=False)))
    assert [column["name"] for column in source.encoding["columns"]] == ["Wet mass", "site", "day"]


def test_an_archive_of_several_files_is_refused(read):
    with pytest.raises(SetupError, match="holds 2 files"):
        read(zipped(frame(), ["test.csv", "train.csv"]), name="t.zip")


def test_a_workbook_needs_its_sheet_and_its_library(read, monkeypatch):
    content = workbook(frame(), ["one", "two"])
    with pytest.raises(SetupError, match=r"dataset\.sheet.*one, two"):
        read(content, name="t.xlsx")
    assert len(read(content, name="t.xlsx", sheet="Two").test) == 6
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(SetupError, match=r"openpyxl.*fa-runner\[excel\]"):
        read(content, name="t.xlsx")


def test_raised_digits_are_not_lowered(read):
    column = read(with_remarks(["１０", "10²", "10³"] * 10)).encoding["columns"][-1]
    assert column["categories"] == ["10", "10²", "10³"]


@pytest.mark.parametrize("flag", ["1", "0"])
def test_a_flag_that_is_set_or_empty_is_an_input(read, flag):
    train = read(with_remarks(["", flag] * 15), standardize=False).train
    assert torch.equal(train.inputs[:, -1] == int(flag), train.targets == 1)
