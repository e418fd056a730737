"""`init_from` knows the samples and groups that it was trained on, in whatever form they come."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from fa_runner.data import folder, npz
from fa_runner.data.holdout import Holdout
from fa_runner.data.source import InMemory, Source
from fa_runner.data.splits import Data
from fa_runner.data.torch_data import from_torch
from fa_runner.training.setup.data import _load

RANDOM, CPU, NO_VAL = np.random.default_rng(0), torch.device("cpu"), Holdout(val=0)
SMALL = ("model.hidden=[4]", "val_fraction=0")
# The first run trains on the first rows, and ten of them are in the second run's test set.
FIRST, SECOND = (slice(0, 20), slice(50, 60)), (slice(30, 50), slice(10, 30))
LABELS = np.arange(60) % 2


def source_of(inputs, splits):
    parts = (InMemory(torch.as_tensor(inputs[at]), torch.tensor(LABELS[at])) for at in splits)
    return Source(*parts, ["a", "b"], "made")


def kept(first, second):
    """The second source's test rows that are new after the first."""
    traces = [Data(first, NO_VAL).trace(0)]
    return Data(second, NO_VAL).after(traces, traces, 0).split(0, CPU).test.rows.tolist()


NEW = list(range(10, 20))
TEXTS = [RANDOM.integers(3, 99, 9 + row % 12).tolist() for row in range(60)]


def rows_of(width, padding, left=False, end=()):
    cut = [[*text[: width - len(end)], *end] for text in TEXTS]
    fill = [[padding] * (width - len(text)) for text in cut]
    return np.array([b + a if left else a + b for a, b in zip(cut, fill, strict=True)])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (rows_of(20, -100), rows_of(31, -100)),
        (rows_of(20, 0), rows_of(20, 1, left=True)),
        (rows_of(24, 0), rows_of(20, -100)),
        (rows_of(21, -100, end=[2]), rows_of(8, -100, end=[2])),
        (rows_of(12, -100, end=[2]), rows_of(40, -100, end=[2])),
        (rows_of(20, 0)[..., None] * [0.5, 2], rows_of(25, 0)[..., None] * [0.5, 2]),
    ],
    ids=["longer", "left", "masked", "cut", "uncut", "features"],
)
def test_a_sequence_is_known_however_it_is_padded_or_cut(first, second):
    assert kept(source_of(first, FIRST), source_of(second, SECOND)) == NEW


def test_a_prompt_that_all_texts_begin_with_makes_no_copies():
    rows = np.c_[np.tile(np.arange(3, 23), (60, 1)), RANDOM.integers(3, 99, (60, 10))]
    longer = np.pad(rows, [(0, 0), (0, 5)], constant_values=-100)
    assert kept(source_of(rows, FIRST), source_of(longer, SECOND)) == NEW


def test_a_vector_is_known_in_another_type_and_loader():
    x = RANDOM.random((60, 5))
    sets = tuple(TensorDataset(torch.tensor(x[at]), torch.tensor(LABELS[at])) for at in SECOND)
    assert kept(source_of(x.astype(np.float32), FIRST), from_torch(sets, "mine")) == NEW


PICTURES = [Image.fromarray(it) for it in RANDOM.integers(256, size=(60, 6, 6, 3), dtype=np.uint8)]


def pixels(side):
    return np.stack([picture.resize((side, side), Image.BICUBIC) for picture in PICTURES])


def photos(root, splits, side=24, **options):
    for split, rows in zip(("train", "test"), splits, strict=True):
        (root / split / "a").mkdir(parents=True)
        (root / split / "b").mkdir()
        for row in range(60)[rows]:  # the last is alone in its class, so that the order stays
            name = "b" if row == rows.stop - 1 else "a"
            PICTURES[row].resize((side, side)).save(root / split / name / f"{row:02}.png")
    return folder(str(root), str(root.parent), workers=0, **options)


@pytest.mark.parametrize(
    "options",
    [{"image_size": 2}, {"side": 40, "image_size": 24}, {"side": 17, "memory_limit_mb": 0}],
    ids=["read smaller", "saved larger", "streamed"],
)
def test_an_image_file_is_known_at_another_size(tmp_path, options):
    assert kept(photos(tmp_path / "a", FIRST), photos(tmp_path / "b", SECOND, **options)) == NEW


def test_an_array_of_images_is_known_at_another_size_and_scale():
    assert kept(source_of(pixels(32), FIRST), source_of(pixels(20) / 255, SECOND)) == NEW


def archive(name, splits, x, **arrays):
    named = {"x": x, "y": LABELS, **arrays}
    sides = list(zip(("train", "test"), splits, strict=True))
    np.savez(name, **{f"{key}_{s}": it[at] for key, it in named.items() for s, at in sides})
    return "dataset=npz", f"dataset.path={name}", *SMALL


def test_a_group_stays_out_if_any_of_its_samples_was_trained_on(tmp_path):
    x, who = RANDOM.random((60, 5)), np.r_[np.arange(20), np.arange(18, 58)]
    archive(tmp_path / "a.npz", FIRST, x)
    archive(tmp_path / "b.npz", SECOND, x, groups=who)
    assert kept(npz(str(tmp_path / "a.npz")), npz(str(tmp_path / "b.npz"))) == NEW[2:]


@pytest.mark.parametrize("epochs", [0, 1])
def test_new_samples_of_a_group_that_an_earlier_run_had_stay_out(fa_run, epochs):
    who, (a, b, c) = np.arange(60) // 2, RANDOM.random((3, 60, 5))
    first = fa_run(*archive("a.npz", FIRST, a, groups=who))
    second = fa_run(*archive("b.npz", FIRST, b), f"init_from={first.folder}")
    words = *archive("c.npz", SECOND, c, groups=who.astype(str)), f"epochs={epochs}"
    third = fa_run(*words, f"init_from={second.folder}")
    assert "Left out: 10 of 20 test samples" in third.out
    assert third.result["data"]["split"] != second.result["data"]["split"] == "random"


def test_copies_that_a_run_without_groups_trained_on_stay_out(fa_run):
    words = archive("a.npz", (slice(0, 40), slice(30, 60)), RANDOM.random((60, 5)))
    first = fa_run(*words, "dataset.group=none")
    assert "Left out: 10 of 30 test samples" in fa_run(*words, f"init_from={first.folder}").out


TABLE = ("dataset=csv", "dataset.target=y", *SMALL)


def table(name, x, splits, **columns):
    rows = pd.DataFrame(x).add_prefix("f").assign(y=LABELS, **columns)
    rows[splits[0]].to_csv(f"{name}.csv", index=False)
    rows[splits[1]].to_csv(f"{name}_test.csv", index=False)
    return *TABLE, f"dataset.path={name}.csv", f"dataset.test_path={name}_test.csv"


def test_a_tables_patients_stay_out_though_their_rows_are_new(fa_run):
    (a, b), who = RANDOM.random((2, 60, 5)), [f"p{row // 2}" for row in range(60)]
    first = fa_run(*table("a", a, FIRST, who=who), "dataset.group=who")
    second = fa_run(*table("b", b, SECOND, who=who), f"init_from={first.folder}")
    assert "Left out: 10 of 20 test samples" in second.out


def test_a_row_is_known_under_other_codes_for_gaps(fa_run):
    x, wait = RANDOM.random((60, 5)), np.where(LABELS, 999, np.arange(60))
    first = fa_run(*table("a", x, FIRST, wait=wait), "dataset.missing={wait:[]}")
    words = *table("b", x, SECOND, wait=wait), "dataset.missing={wait:[999]}"
    assert "Left out: 10 of 20 test samples" in fa_run(*words, f"init_from={first.folder}").out


def test_data_that_cannot_be_compared_is_refused(fa_run):
    x = RANDOM.random((60, 5))
    pd.DataFrame(x).add_prefix("f").assign(y=LABELS).to_csv("t.csv", index=False)
    first = fa_run("dataset=csv", "dataset.path=t.csv", "dataset.target=y", *SMALL)
    words = *archive("a.npz", SECOND, x), f"init_from={first.folder}"
    assert "a table, which cannot be compared with vectors" in fa_run.error(*words)
    assert "may have trained" in fa_run(*words, "dataset.group=none").result["warnings"][0]


def test_a_run_of_an_earlier_release_has_its_data_read_again(fa_run):
    x = RANDOM.random((60, 5))
    first = fa_run(*archive("a.npz", FIRST, x))
    path = first.result["folder"] / "checkpoint.pt"
    stored = torch.load(path)
    del stored["lineage"]
    torch.save(stored | {"trained_on": None, "inherited": None, "leaks": []}, path)
    words = *archive("b.npz", SECOND, x), f"init_from={first.folder}"
    assert "Left out: 10 of 20 test samples" in fa_run(*words).out

    Path("a.npz").unlink()
    _load.cache_clear()
    assert "0.2.0 or before whose data cannot be found as it was" in fa_run.error(*words)
