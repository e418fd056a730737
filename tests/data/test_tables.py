"""Tables as people save them."""

import numpy as np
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
    def saved(text=CLEAN, target="kind", **options):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return csv(str(tmp_path / "t.csv"), target, **options)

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
        "Left out: id (an identifier), remark (free text, dates or an identifier)",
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
        (lines(separator=";").replace(".", ","), {"decimal": "comma"}),
        (lines(ROWS), {"header": False, "target": 4}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN + "31,2.5,sud,n31,\n", {}),
    ],
    ids=range(13),
)
def test_other_ways_to_save_it_give_the_same(read, text, options):
    assert tensors(read(text, **options)) == tensors(read())


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (lines(separator=";").replace(".", ","), {}, "line 2 has '0,5'.*dataset.decimal=comma"),
        (CLEAN, {"decimal": "comma"}, "cannot have a point"),
        (CLEAN.replace(".", ","), {}, "line 2 has more than 5 cells"),
        (lines(ROWS), {}, "dataset.header=false"),
        (lines(ROWS), {"target": 4}, "dataset.header=false"),
        ("a,b,c,d\n" + CLEAN, {}, "dataset.header=1"),
        (CLEAN.replace("25.5", "about 25", 1), {}, "'Mass'.*line 7 has 'about 25'"),
        (CLEAN.replace(".5", "%"), {}, "'Mass' holds numbers"),
        (CLEAN.replace("remark", "site"), {}, "two columns named 'site'"),
        (CLEAN.encode("cp1252"), {}, "dataset.encoding"),
        (CLEAN, {"target": "kinds"}, "Did you mean 'Kind'"),
        (CLEAN, {"target": "remark"}, "30 different texts"),
        (CLEAN, {"max_bytes": 9999}, "limits.memory_mb"),
        ("", {}, "no table"),
    ],
    ids=range(14),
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


@pytest.mark.parametrize("form", ["{} g", "{}.5kg", "{} °C", "{} m²", "{} km/h", "USD {}"])
@pytest.mark.parametrize("target", ["kind", "remark"])
def test_numbers_with_units_are_no_categories(read, form, target):
    with pytest.raises(SetupError, match="'remark' holds numbers, but line 2"):
        read(with_remarks([form.format(n % 12) for n in range(30)]), target)


def test_dates_with_points_are_left_out(read):
    assert tensors(read(with_remarks([f"{n + 1:02}.01.2020" for n in range(30)]))) == tensors(
        read()
    )


def test_raised_digits_are_not_lowered(read):
    column = read(with_remarks(["１０", "10²", "10³"] * 10)).encoding["columns"][-1]
    assert column["categories"] == ["10", "10²", "10³"]


@pytest.mark.parametrize("flag", ["1", "0"])
def test_a_flag_that_is_set_or_empty_is_an_input(read, flag):
    train = read(with_remarks(["", flag] * 15), standardize=False).train
    assert torch.equal(train.inputs[:, -1] == int(flag), train.targets == 1)
