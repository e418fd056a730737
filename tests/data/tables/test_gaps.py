"""Codes for gaps erase no real value, and the settings that messages advise work as they stand."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

from fa_runner import SetupError, load_model
from fa_runner.data import csv

N = np.arange(100)
TABLE = pd.DataFrame({"a": np.sin(N).round(3), "y": np.array(["p", "q"])[N % 2]})
CALLS = TABLE.assign(wait=np.where(N % 2, 999, N // 4), seconds=N * 9 + 270.0)
REGIONS = TABLE.assign(y=["EU", "NA", "AS", "?"] * 25)
RUN = ("dataset=csv", "dataset.path=t.csv", "dataset.target=y", "model.hidden=[4]")


@pytest.fixture
def read(tmp_path):
    def saved(table, **options):
        table.to_csv(tmp_path / "t.csv", index=False)
        return csv(str(tmp_path / "t.csv"), "y", standardize=False, **options)

    return saved


def values(source, column):
    return [
        v for it in (source.train, source.val, source.test) for v in it.inputs[:, column].tolist()
    ]


def advised(message):
    return [shlex.split(it)[0] for it in re.findall(r"'dataset\.missing=.*?\}'", message)]


@pytest.mark.parametrize(
    ("missing", "classes"),
    [
        ({"y": []}, ["?", "AS", "EU", "NA"]),
        ({"Y": ["?"]}, ["AS", "EU", "NA"]),
        ({"1": "NA"}, ["?", "AS", "EU"]),
        (["NA", "?"], ["AS", "EU"]),
    ],
)
def test_a_class_that_is_spelled_like_a_gap_follows_the_setting(read, missing, classes):
    source = read(REGIONS, missing=missing)
    assert (source.classes, len(values(source, 0))) == (classes, 25 * len(classes))


@pytest.mark.parametrize("missing", [None, [], ["?"], {"a": []}])
def test_it_is_otherwise_asked_about(read, missing):
    with pytest.raises(SetupError, match="'NA' on line 3, which may be a class or a gap"):
        read(REGIONS, missing=missing)


def test_na_among_numbers_is_a_gap_unless_the_column_has_none(read):
    grades = TABLE.assign(y=["1", "2", "NA", "3"] * 25)
    assert read(grades).classes == ["1", "2", "3"]
    assert read(grades, missing={"y": []}).classes == ["1", "2", "3", "NA"]
    gappy = TABLE.assign(a=TABLE.a.astype(str).mask(N % 3 == 0, "NA"))
    assert read(gappy, missing={"a": [9]}).digest == read(gappy).digest
    with pytest.raises(SetupError, match="'a' holds numbers, but line 2 has 'NA'"):
        read(gappy, missing={"a": []})


def test_a_columns_code_spares_the_others(read):
    source = read(CALLS, missing={"wait": [999]})
    assert max(values(source, 1)) == 24
    assert sorted(values(source, 2)) == CALLS.seconds.tolist()
    with pytest.raises(SetupError, match=r"'seconds'.*\{wait:\[999\],seconds:\[-9999\]\}"):
        read(CALLS.replace({"seconds": {270: -9999}}), missing={"wait": [999]})
    with pytest.raises(SetupError, match=r"dataset\.missing: there is no column 'wiat'"):
        read(CALLS, missing={"wiat": [999]})


@pytest.mark.parametrize(
    ("table", "code", "message"),
    [
        (CALLS, 999, r"values of 'seconds'.*\{wait:\[999\]\}"),
        (CALLS.astype({"seconds": int}), "999", "values of 'seconds'"),
        (TABLE.assign(births=N % 7, sugar=(N + 70) * (N % 9 > 0)), 0, r"'births'.*\{sugar:\[0\]\}"),
    ],
)
def test_a_code_for_all_columns_is_refused_among_ordinary_values(read, table, code, message):
    with pytest.raises(SetupError, match=message):
        read(table, missing=[code])


def test_a_code_for_all_columns_serves_where_it_stands_apart(read):
    source = read(TABLE.assign(b=N % 7 - 1, c=N % 5 - 1), missing=[-1], drop="a")
    assert min(values(source, 0) + values(source, 1)) == 0


def test_both_answers_about_a_class_can_be_pasted_and_reach_predictions(fa_run):
    REGIONS.assign(home=["NA", "", "EU", "NA", ""] * 20).to_csv("t.csv", index=False)
    keep, leave = advised(fa_run.error(*RUN, "dataset.missing={home:[]}"))
    assert load_model(fa_run(*RUN, leave).result["folder"], raw=True).classes == ["AS", "EU"]
    model = load_model(fa_run(*RUN, keep).result["folder"], raw=True)
    assert model.classes == ["?", "AS", "EU", "NA"]
    rows = [{"a": 0, "home": home} for home in (None, "EU", "NA")]
    assert model.encode(rows)[:, 1:].tolist() == np.eye(3).tolist()


def test_a_columns_code_reaches_predictions_and_is_no_part_of_the_identity(fa_run, tmp_path):
    table = CALLS.rename(columns={"wait": "durée (s)"}).assign(seconds=N * 9 + 271)
    table.to_csv("t.csv", index=False)
    by_number = advised(fa_run.error(*RUN))[0]
    assert by_number == "dataset.missing={2:[999]}"
    settings = ("dataset.missing={2:[999],a:[77]}", "dataset.missing=[999]")
    folders = [fa_run(*RUN, setting).result["folder"] for setting in (by_number, *settings)]
    assert len({folder.name for folder in folders}) == 1
    rows = pd.DataFrame({"a": 0, "durée (s)": [999, None, 3], "seconds": [990, 999, 1008]})
    rows.to_json("new.jsonl", orient="records", lines=True)
    for folder in folders:
        for given in (rows, tmp_path / "new.jsonl"):
            _, wait, seconds = load_model(folder, raw=True).encode(given).T.tolist()
            assert wait[0] == wait[1] != wait[2]
            assert seconds[1] == pytest.approx((seconds[0] + seconds[2]) / 2, abs=1e-6)


def test_a_label_that_may_mark_no_label_names_its_column(read):
    with pytest.raises(SetupError, match=r"'dataset\.missing=\{y:\[-1\]\}'"):
        read(TABLE.assign(y=N % 3 - 1))
    assert read(TABLE.assign(y=N % 3 - 1), missing={"y": [-1]}).classes == ["0", "1"]
