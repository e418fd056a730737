"""`mode=untrained`, the row that every rule has to beat."""

import numpy as np
import pytest
import torch
from commands import read_checkpoint
from loops import loop_on
from nets import assert_same

SMALL = ("model.hidden=[8]", "batch_size=500")


def by_mode(outcome):
    assert outcome.status == 0, outcome.err
    return {row["mode"]: row for row in outcome.table}


def test_it_scores_the_weights_that_the_others_start_from(fa_run):
    result = fa_run("mode=untrained", "epochs=3", "preconditioner=kfac", *SMALL).result
    start = loop_on(torch.device("cpu"), "mode=BP", *SMALL)
    inputs, labels = start.splits.test.head(10**4)
    right = start.parts.model(inputs).argmax(1) == labels
    assert result["test_accuracy"] == pytest.approx(100 * float(right.double().mean()))
    assert_same(read_checkpoint(result)["best_model"], dict(start.parts.model.state_dict()))
    assert (result["epochs"], result["cost"], result["angles"]) == (0, None, {})


@pytest.mark.parametrize("rates", [["lr=1e-3,1e-2"], ["lr=search", "search.trials=2"]])
def test_it_has_one_unmarked_row_with_no_rate_and_no_length(fa_run, rates):
    outcome = fa_run("-m", "mode=untrained,BP", "epochs=2", *rates, *SMALL)
    rows = by_mode(outcome)
    assert [result["mode"] for result in outcome.results].count("untrained") == 1
    assert float(rows["untrained"]["test_accuracy"]) < 20
    assert rows["untrained"]["remarks"] == rows["untrained"]["lr"] == ""
    assert "epochs" not in rows["BP"]
    paper = (outcome.folder / "paper.tex").read_text("utf-8")
    assert "All trained rows have 2 epochs" in paper
    assert "unequal budgets" not in paper
    assert "differs from" not in outcome.out + outcome.err


def test_behind_init_from_it_keeps_its_name_and_takes_new_classes(fa_run):
    earlier = fa_run("mode=BP", *SMALL).result
    start = f"init_from={earlier['folder']}"
    result = fa_run("mode=untrained", start, *SMALL).result
    assert (result["mode"], result["test_loss"]) == ("untrained", earlier["test_loss"])
    images = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)
    np.savez("other.npz", x=images, y=np.arange(60) % 3)
    other = ("dataset=npz", "dataset.path=other.npz", "model.activation=tanh")
    assert fa_run("mode=untrained", start, *other, *SMALL).status == 0
