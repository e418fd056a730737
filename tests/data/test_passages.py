"""Passages that a running text repeats count in no held-out score."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fa_runner import load_model
from fa_runner.data import passages, text
from fa_runner.data.holdout import Holdout
from fa_runner.data.passages import Passages
from fa_runner.data.splits import Data

TEXT = ("dataset=text", "dataset.context=10", "model.width=4", "model.depth=1")


def letters(count, seed):
    return "".join(np.random.default_rng(seed).choice(list("abcdefgh"), count))


def windows(tokens, width=7):
    return F.pad(torch.tensor(tokens), (0, -len(tokens) % width), value=-100).view(-1, width)


def repeated_by_strings(tokens, earlier, names):
    """Each shortest run of tokens with 50 characters is looked up as a string."""

    def runs(stream):
        for end in range(1, len(stream) + 1):
            for start in reversed(range(end)):
                if len(written := "".join(names[it] for it in stream[start:end])) >= 50:
                    yield start, end, written
                    break

    known = {written for stream in earlier for _, _, written in runs(stream)}
    return {at for start, end, it in runs(tokens) if it in known for at in range(start, end)}


@pytest.mark.parametrize("names", [list("abcd"), ["a", "bb", "ccccc", "ddddddddd"]])
def test_the_repeats_are_those_that_a_search_for_strings_finds(monkeypatch, names):
    monkeypatch.setattr(passages, "_TOKENS_AT_ONCE", 64)
    train, val, test = np.random.default_rng(0).integers(4, size=(3, 400))
    val[100:170], test[:60], test[100:155] = train[30:100], train[340:], val[300:355]
    test[200:208], test[300:345] = train[200:208], train[120:165]
    parts = {"train": train, "val": val, "test": test}
    found = Passages(names).repeated({name: windows(it) for name, it in parts.items()})
    for name, earlier in (("val", [train]), ("test", [train, val])):
        expected = repeated_by_strings(parts[name], earlier, names)
        assert set(found[name].flatten().nonzero()[:, 0].tolist()) == expected
        assert 60 < len(expected) < 200


def test_a_score_covers_the_new_characters_alone(fa_run):
    train = letters(800, 0)
    test = "x" + letters(49, 1) + "y" + train[300:400] + "z" + letters(48, 2)
    Path("t.txt").write_text(train + test)
    run = fa_run(*TEXT, "dataset.path=t.txt", "val_fraction=0", "dataset.test_fraction=0.2")
    assert "Left out: 100 of 199 test characters" in run.out
    model = load_model(run.result["folder"], raw=True)
    logits = torch.cat([model(test[at : at + 10])[0] for at in range(0, 200, 10)])[:-1]
    losses = F.cross_entropy(logits, model.encode(test)[0, 1:], reduction="none")
    expected = torch.cat([losses[:50], losses[150:]]).mean().exp().item()
    assert run.result["test_perplexity"] == pytest.approx(expected, rel=1e-5)
    assert run.result["data"]["split"] != "random"


def test_phrases_stay_and_the_split_keeps_its_name(tmp_path):
    phrase = letters(40, 0)
    (tmp_path / "t.txt").write_text(
        "".join(f"{phrase}{n:03}{n:03}{n:03}|{n:03}" for n in range(60))
    )
    source = text(str(tmp_path / "t.txt"))
    data = Data(source, Holdout())
    assert data.split_digest == "random"
    assert data.split(0, torch.device("cpu")).test.head(99)[1].equal(source.test.targets)


def test_a_test_part_that_is_a_copy_is_refused(fa_run):
    Path("t.txt").write_text(letters(320, 0) * 10 + "The end.")
    assert "test part of t.txt is a copy" in fa_run.error(*TEXT, "dataset.path=t.txt").replace(
        str(Path.cwd()) + "/", ""
    )
    assert fa_run(*TEXT, "dataset.path=t.txt", "dataset.group=none").status == 0


def test_init_from_knows_a_passage_in_another_text_and_context(fa_run):
    old = letters(1000, 0)
    Path("a.txt").write_text(old)
    Path("b.txt").write_text(letters(1000, 1))
    Path("c.txt").write_text(letters(2700, 2) + letters(100, 3) + old[203:303] + letters(100, 4))
    Path("d.txt").write_text(letters(2700, 2) + old[100:400])
    gru = ("dataset=text", "model=gru", "model.width=4", "batch_size=100")
    first = fa_run(*gru, "dataset.path=a.txt", "dataset.context=10")
    second = fa_run(*gru, "dataset.path=b.txt", f"init_from={first.folder}")
    assert "Left out" not in second.out and second.result["warnings"] == []
    later = (*gru, "dataset.context=7", f"init_from={second.folder}")
    count = fa_run(*later, "dataset.path=c.txt").out.partition("Left out: ")[2].split()[0]
    assert 100 <= int(count) <= 100 + 2 * 16
    assert "copy of passages on which init_from" in fa_run.error(*later, "dataset.path=d.txt")
