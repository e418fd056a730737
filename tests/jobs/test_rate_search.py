"""lr=search."""

import csv
import json
import math

import pytest
import yaml

from fa_runner.config.overrides import Interval
from fa_runner.jobs.studies import RateStudy, Study, first_range

TINY = ("model.hidden=[6]", "batch_size=700", "alignment.every=0")
RATE = Interval("lr", 1e-4, 1e-1, log=True, whole=False, grows=True)
GAIN = Interval("mode.gain", 0.5, 2.0, log=False, whole=False)


def rates_tried(study, merit, budget):
    tried = []
    while len(tried) < budget:
        scored = [point for point in tried if merit(point[RATE]) is not None]
        winner = max(scored, key=lambda point: merit(point[RATE]), default=None)
        size = study.LATER_ROUNDS if tried else study.FIRST_ROUND
        points = study.ask(min(size, budget - len(tried)), winner)
        study.tell([merit(point[RATE]) for point in points])
        tried += points
    return [point[RATE] for point in tried]


def peak_at(best):
    """Training diverges from 30 times the best rate."""
    return lambda rate: None if rate > 30 * best else -abs(math.log10(rate / best))


def records(outcome):
    return [json.loads(path.read_text()) for path in sorted(outcome.folder.glob("searches/*"))]


@pytest.mark.parametrize("best", [1e-6, 2e-5, 4e-4, 3e-3, 0.15, 1.0, 10.0])
def test_ten_trials_enclose_the_best_rate(best):
    rates = rates_tried(RateStudy([RATE]), peak_at(best), 10)
    assert len(set(rates)) == 10
    assert min(rates) < best < max(rates)
    assert min(abs(math.log10(rate / best)) for rate in rates) < 0.15


def test_a_larger_budget_adds_new_rates_to_those_of_a_smaller():
    rates = rates_tried(RateStudy([RATE]), peak_at(0.5), 60)
    assert len(set(rates)) == 60
    for budget in (1, 3, 5, 10):
        assert rates_tried(RateStudy([RATE]), peak_at(0.5), budget) == rates[:budget]


@pytest.mark.parametrize("best", [1e-6, 10.0])
def test_the_range_grows_beside_an_interval(best):
    rates = rates_tried(Study([RATE, GAIN]), peak_at(best), 20)
    assert min(rates) < best < max(rates)


@pytest.mark.parametrize(
    ("optimizer", "model", "ends"),
    [
        ("Adam", {}, (1e-4, 0.1)),
        ("SGD", {}, (1e-3, 1.0)),
        ("Adam", {"pretrained": True}, (1e-6, 1e-3)),
    ],
)
def test_the_first_range_suits_the_optimizer_and_the_model(optimizer, model, ends):
    config = {"optimizer": {"_target_": f"torch.optim.{optimizer}"}, "model": model}
    first = first_range(RATE, config)
    assert (first.low, first.high) == ends


def test_the_record_and_the_caption_have_the_range_that_was_covered(fa_run):
    command = (*TINY, "mode=shallow", "lr=search")
    short = fa_run(*command, "search.trials=5")
    assert "is the highest that was tried" in short.out
    whole = fa_run(*command, into=short.folder)
    (record,) = records(whole)
    rates = [result["lr"] for result in whole.results]
    assert (len(rates), record["budget"]) == (10, 10)
    assert record["ranges"]["lr"] == {"low": 1e-4, "high": max(rates), "log": True}
    assert max(rates) > 0.1
    assert f" to {max(rates):g} on a log scale)" in whole.out

    other_seed = fa_run(*command, "seed=1", into=short.folder)
    (taken,) = [result["lr"] for result in other_seed.results if result["seed"] == 1]
    assert taken == record["trials"][record["winner"]]["values"]["lr"]


def test_rows_get_one_budget_whether_or_not_an_interval_applies(fa_run):
    searched = ("lr=search", "mode.gain=interval(0.5,2)", "search.trials=5")
    outcome = fa_run("-m", *TINY, "mode=BP,DFA", "seed=0,1", *searched)
    rows = csv.DictReader((outcome.folder / "comparison.csv").open(encoding="utf-8"))
    assert [(row["trials"], row["n"]) for row in rows] == [("5", "2")] * 2
    assert [set(record["ranges"]) for record in records(outcome)] == [{"lr"}, {"lr", "mode.gain"}]


def test_only_with_the_flag_does_a_preset_sweep(fa_run, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "lr: search\nhydra.sweeper.params:\n  mode: BP,FA\n"
    )

    def budgets(*words):
        outcome = fa_run("--cfg", "-cd", str(tmp_path), "experiment=mine", *words)
        return [config["search"]["trials"] for config in yaml.safe_load_all(outcome.out)]

    assert budgets() == [10]
    assert budgets("-m") == [10, 10]
    assert budgets("-m", "lr=0.1") == [None, None]
