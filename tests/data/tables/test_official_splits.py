"""A table whose splits come in files of their own."""

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers

from fa_runner import SetupError, load_model
from fa_runner.data import csv
from fa_runner.data.holdout import Holdout

N = np.arange(100)
ALL = pd.DataFrame(
    {
        "size": N + 0.5,
        "mass": np.sin(N).round(4),
        "site": np.array(["north", "south", "7"])[N % 3],
        "y": np.array(["p", "q"])[N % 2],
    }
)
TRAIN, VAL, TEST = ALL[:60], ALL[60:75], ALL[75:]


@pytest.fixture
def read(tmp_path):
    def saved(train=TRAIN, target="y", header="auto", val=None, test=None, **options):
        paths = {}
        for key, table in (("path", train), ("val_path", val), ("test_path", test)):
            if table is not None:
                paths[key] = str(tmp_path / f"{key}.csv")
                table.to_csv(paths[key], index=False, header=bool(header))
        return csv(target=target, header=header, **paths, **{"standardize": False, **options})

    return saved


def rows_of(source):
    """Each split's rows, by their numbers in ALL."""
    parts = (source.train, source.val, source.test)
    return [part.inputs[:, 0].int().tolist() if part else [] for part in parts]


def test_each_file_is_its_split(read):
    source = read(val=VAL, test=TEST)
    assert rows_of(source) == [list(part.index) for part in (TRAIN, VAL, TEST)]
    assert source.test.targets.tolist() == (TEST.index % 2).tolist()
    without = read(val=VAL, test=TEST, holdout=Holdout(val=0))
    assert rows_of(without) == [list(TRAIN.index), [], list(TEST.index)]


@pytest.mark.parametrize("given", ["val", "test"])
def test_a_lone_file_is_the_test_set_and_validation_comes_out_of_training(read, given):
    train, val, test = rows_of(read(**{given: TEST}))
    assert (sorted(train + val), len(val), test) == (list(TRAIN.index), 6, list(TEST.index))


def test_a_subset_cuts_the_files_in_proportion(read):
    parts = rows_of(read(val=VAL, test=TEST, holdout=Holdout(subset=24)))
    assert [len(part) for part in parts] == [24, 6, 10]
    assert all(set(it) < set(to.index) for it, to in zip(parts, (TRAIN, VAL, TEST), strict=True))


def test_scales_kinds_and_categories_come_from_the_training_rows(read):
    test = TEST.assign(site=["7"] * 24 + ["8"], mass=np.nan, late=1)
    source = read(TRAIN.assign(late=0), val=VAL.assign(late=1), test=test, standardize=True)
    size = (TEST["size"] - TRAIN["size"].mean()) / TRAIN["size"].std(ddof=0)
    mass = (TRAIN.mass.median() - TRAIN.mass.mean()) / TRAIN.mass.std(ddof=0)
    expected = np.c_[size, np.full(25, mass), np.arange(25) < 24, np.zeros((25, 2))]
    assert np.allclose(source.test.inputs, expected, atol=1e-5)


def test_a_files_order_spelling_and_other_columns_change_nothing(read):
    other = TEST.assign(site=TEST.site.str.upper(), more=3).iloc[:, ::-1].rename(columns=str.title)
    source = read(TRAIN.assign(remark=TRAIN.index.map("n{}".format)), test=other)
    plain = read(test=TEST)
    assert (source.digest, source.split) == (plain.digest, plain.split)
    assert torch.equal(source.test.inputs, plain.test.inputs)


def test_every_file_and_its_bounds_count_in_the_fingerprint(read):
    sources = [
        read(val=VAL, test=TEST),
        read(val=VAL.assign(mass=0.5), test=TEST),
        read(val=VAL, test=TEST.assign(y="p")),
        read(val=ALL[60:80], test=ALL[80:]),
        read(ALL),
    ]
    assert len({source.digest for source in sources}) == 5
    assert len({source.split for source in sources}) == 3


def test_copies_in_a_later_file_are_left_out(read):
    source = read(val=ALL[55:80], test=TEST)
    assert rows_of(source) == [list(range(55)), list(range(55, 75)), list(TEST.index)]
    assert "Left out: 5 training rows with a copy or their group in a held-out file" in source.notes
    assert len(read(val=ALL[55:80], test=TEST, holdout=Holdout(group="none")).train) == 60
    with pytest.raises(SetupError, match=r"60 of 60 training rows.*dataset\.group=none"):
        read(test=TRAIN)


def test_a_group_in_two_files_is_left_out_of_training(read):
    visits = ALL.assign(patient_id=N // 4)
    source = read(visits[:62], test=visits[62:])
    train, val, _ = rows_of(source)
    assert source.groups["train"].tolist() == [str(row // 4) for row in train]
    assert sorted(train + val) == list(range(60))
    assert not {row // 4 for row in train} & {row // 4 for row in val}


def test_an_identifier_that_only_repeats_between_files_is_asked_about(read):
    files = {"train": TRAIN.assign(id=N[:60]), "test": TEST.assign(id=N[:25])}
    with pytest.raises(SetupError, match=r"dataset\.group=id.*dataset\.drop"):
        read(**files)
    assert rows_of(read(**files, holdout=Holdout(group="id", val=0)))[0] == list(range(25, 60))
    assert rows_of(read(**files, drop="id", holdout=Holdout(val=0)))[0] == list(range(60))


def test_a_dropped_column_is_a_group_only_if_it_is_named(read):
    posts = ALL.assign(post_id=N // 4)
    assert rows_of(read(posts, drop="post_id")) == rows_of(read(ALL)) != rows_of(read(posts))
    named = read(posts, drop="post_id", holdout=Holdout(group="post_id"))
    assert rows_of(named) == rows_of(read(posts))


def test_several_labels_are_those_of_the_training_file(read):
    train = TRAIN.assign(y=["p|q", "q", "r"] * 20)
    source = read(train, test=TEST.assign(y="r"), task="multilabel")
    assert source.test.targets.tolist() == [[0, 0, 1]] * 25
    with pytest.raises(SetupError, match="the label 's' is in the test set"):
        read(train, test=TEST.assign(y="r|s"), task="multilabel")
    flags = ALL.assign(y=N % 2, z=np.where(N < 60, N % 3 == 0, 1 - N % 2))
    assert read(flags[:60], ["y", "z"], test=flags[75:]).test.targets[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"val": VAL.drop(columns="mass")}, "val_path: The file lacks .* column 'mass'"),
        ({"test": TEST.drop(columns="y")}, "test_path: .* no column 'y', so it has no labels"),
        ({"test": TEST.assign(y="")}, "test_path: No row has a value for the target 'y'"),
        ({"test": TEST.assign(y="r")}, "the class 'r' is in the test set"),
        ({"test": TEST.assign(y="NA")}, "test_path: The target 'y' has 'NA'"),
        ({"test": TEST.assign(mass="heavy")}, "test_path: The column 'mass'.* line 2 has 'heavy'"),
        ({"test": TEST.assign(mass="2020-01-02")}, "'mass' holds numbers in the training file"),
        ({"test": TEST.assign(mass=-9999)}, "-9999 stands apart"),
        (
            {
                "train": TRAIN.assign(mass=[f"{n} g" for n in N[:60]]),
                "test": TEST.assign(mass="2 kg"),
            },
            "in kg here, and in g in the training file",
        ),
        ({"test": TEST.iloc[:, 1:], "header": False, "target": 3}, "3 columns and the training"),
        ({"test_path": "nowhere.csv"}, "dataset.test_path=nowhere.csv is not a file"),
    ],
    ids=range(11),
)
def test_a_file_that_does_not_fit_is_named(read, files, message):
    with pytest.raises(SetupError, match=message):
        read(**files)


def test_the_reported_score_is_that_of_the_test_file(fa_run):
    TRAIN.to_csv("train.tsv", sep="\t", index=False, header=False)
    TEST.to_csv("test.tsv", sep="\t", index=False, header=False)
    TEST.to_csv("moved (é).csv", index=False, header=False)
    words = ("dataset=csv", "dataset.path=train.tsv", "dataset.header=false", "dataset.target=3")
    result, moved = (
        fa_run(*words, "model.hidden=[4]", f"dataset.test_path={path}").result
        for path in ("test.tsv", "moved (é).csv")
    )
    predicted = load_model(result["folder"], raw=True).predict("test.tsv")
    assert result["test_accuracy"] == pytest.approx(100 * (predicted == TEST.y).mean())
    assert result["folder"].name == moved["folder"].name
    assert {"dataset.test_fraction", "val_fraction"} & {*result["no_effect"]} == {
        "dataset.test_fraction"
    }


def test_texts_come_from_files_without_a_header(read, tmp_path):
    words = ["[UNK]", *map(str, N), "word"]
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    own.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=own).save_pretrained(tmp_path / "words")
    texts = pd.DataFrame({"text": [f"{n} word" for n in N], "y": N % 2})
    options = {"header": False, "text_column": 0, "tokenizer": str(tmp_path / "words")}
    source = read(texts[:62], 1, val=texts[60:75], test=texts[75:], **options)
    assert rows_of(source) == [list(part.index + 1) for part in (TRAIN, VAL, TEST)]
