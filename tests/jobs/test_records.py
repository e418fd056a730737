"""What a run records of how it was made."""

from pathlib import Path

import numpy as np

SMALL = ("model.hidden=[4]", "batch_size=700")


def save_rows(name, rows):
    numbers = np.random.default_rng(0).random((200, 20))[:rows]
    np.savez(name, x=numbers, y=np.arange(rows) % 2)
    return "dataset=npz", f"dataset.path={name}"


def test_the_sizes_are_those_of_the_splits(fa_run):
    data = fa_run(*SMALL, *save_rows("all.npz", 200)).result["data"]
    assert (data["sizes"], data["unit"]) == ({"train": 144, "val": 16, "test": 40}, "samples")
    without = fa_run(*SMALL, *save_rows("all.npz", 200), "val_fraction=0").result["data"]
    assert without["sizes"] == {"train": 160, "val": 0, "test": 40}


def test_the_sizes_leave_out_what_init_from_was_trained_on(fa_run):
    first = fa_run(*SMALL, *save_rows("half.npz", 100))
    second = fa_run(*SMALL, *save_rows("all.npz", 200), f"init_from={first.folder}")
    left = 40 - second.result["data"]["sizes"]["test"]
    assert f"Left out: {left} of 40 test samples" in second.out


def test_a_running_text_is_counted_in_windows(fa_run):
    Path("t.txt").write_text("".join(np.random.default_rng(0).choice(list("abcdefgh"), 2000)))
    words = "mode=BP", "dataset=text", "dataset.path=t.txt", "dataset.context=20", "model.width=4"
    data = fa_run(*words).result["data"]
    assert data["unit"] == "windows"
    assert 95 <= sum(data["sizes"].values()) <= 100
