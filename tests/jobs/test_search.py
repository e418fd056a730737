"""search.trials, through fa-run."""

import csv
import json
import math
import re

import pytest

from fa_runner.cli import report
from fa_runner.config.overrides import Interval
from fa_runner.jobs.launch import Launcher
from fa_runner.jobs.studies import Study
from fa_runner.training.step import Step

RATES = "lr=tag(log,interval(1e-4,1e-1))"
TINY = ("-m", "model.hidden=[6]", "batch_size=700", "alignment.every=0")


def table(outcome):
    rows = csv.DictReader((outcome.folder / "comparison.csv").open(encoding="utf-8"))
    return [{k: v for k, v in r.items() if not k.startswith(("seconds", "peak"))} for r in rows]


def paper(outcome):
    text = (outcome.folder / "paper.tex").read_text(encoding="utf-8")
    return text.replace(f"tab:{outcome.folder.name}", "")


def test_each_row_gets_the_budget_and_a_stopped_search_ends_the_same(fa_run, monkeypatch):
    command = (*TINY, "mode=BP,DFA", RATES, "search.trials=10", "seed=3,4")
    whole = fa_run(*command)
    assert "from 10 trials on the first seed (" in paper(whole)
    for row in table(whole):
        own = [result for result in whole.results if result["mode"] == row["mode"]]
        trials = [result for result in own if result["seed"] == 3]
        best = max(trials, key=lambda result: (result["val_accuracy"], -result["val_loss"]))
        (other,) = [result for result in own if result["seed"] == 4]
        assert (len(trials), row["trials"], row["n"]) == (10, "10", "2")
        assert float(row["lr"]) == best["lr"] == other["lr"]
        assert float(row["test_accuracy"]) == (best["test_accuracy"] + other["test_accuracy"]) / 2

    step, steps = Step.__call__, iter(range(999))

    def interrupted(*args):
        if next(steps) == 2 * 17 + 1:  # within the second round
            raise KeyboardInterrupt
        return step(*args)

    monkeypatch.setattr(Step, "__call__", interrupted)
    stopped = fa_run(*command)
    assert (stopped.status, report.main([str(stopped.folder)])) == (130, 0)
    assert "has done 8 of 10 trials" in paper(stopped)
    resumed = fa_run(*command, into=stopped.folder)
    assert (table(resumed), paper(resumed)) == (table(whole), paper(whole))


def test_a_smaller_or_stopped_search_keeps_the_record_of_a_larger_one(fa_run, monkeypatch):
    folder = fa_run(*TINY, "mode=BP", RATES, "search.trials=9").folder
    (path,) = folder.glob("searches/*")
    record = json.loads(path.read_text())
    smaller = fa_run(*TINY, "mode=BP,DFA", RATES, "search.trials=2", "seed=0,1", into=folder)
    assert json.loads(path.read_text()) == record
    assert [(row["trials"], row["n"]) for row in table(smaller)] == [("9", "2"), ("2", "2")]
    assert "has a search of 9 trials" in smaller.out

    run, rounds = Launcher.run, iter([True, False])

    def stopping(*args):
        if not next(rounds):
            raise KeyboardInterrupt
        return run(*args)

    monkeypatch.setattr(Launcher, "run", stopping)
    assert fa_run(*TINY, "mode=BP", RATES, "search.trials=9", into=folder).status == 130
    assert json.loads(path.read_text()) == record


def test_the_sampler_closes_in_and_shuns_what_diverged():
    interval = Interval("lr", 1e-6, 1.0, log=True, whole=False)
    study, tried = Study([interval]), []
    for count in (8, *[4] * 8):
        exponents = [math.log10(point[interval]) for point in study.ask(count)]
        study.tell([None if x > -3 else -abs(x + 4.2) for x in exponents])
        tried += exponents
    assert sorted(int((x + 6) / 6 * 8) for x in tried[:8]) == list(range(8))
    assert min(abs(x + 4.2) for x in tried) < 0.1
    assert sum(x > -3 for x in tried[8:]) <= 8  # of 32; blind draws would put half there


def test_a_diverged_trial_is_a_bad_one_and_a_winner_at_the_edge_is_flagged(fa_run):
    command = (*TINY, "optimizer=sgd", "loss=mse", "model.activation=identity", "epochs=2")
    outcome = fa_run(*command, "lr=tag(log,interval(1e-1,1e15))", "search.trials=8")
    statuses = {result["lr"]: result["status"] for result in outcome.results}
    assert (outcome.status, statuses[max(statuses)]) == (0, "diverged")
    assert float(table(outcome)[0]["lr"]) == min(statuses)
    assert "lower edge of its range, 0.1 to 1e+15" in outcome.out


def test_any_keys_are_searched_where_they_have_an_effect(fa_run, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "search.trials: 2\nhydra.sweeper.params:\n  mode.gain: interval(0.5,2)\n"
        "  mode.feedback_bits: int(interval(1,8))\n  lr: interval(0.1,0.2)\n"
    )
    outcome = fa_run(*TINY, "-cd", str(tmp_path), "experiment=mine", "mode=BP,FA", "lr=0.01")
    backprop, fa = table(outcome)
    assert [result["mode"] for result in outcome.results] == ["BP", "FA", "FA"]
    assert (backprop["mode.gain"], backprop["trials"], fa["lr"]) == ("", "", "0.01")
    (record,) = (json.loads(path.read_text()) for path in outcome.folder.glob("searches/*"))
    assert record["trials"][record["winner"]]["values"] == {
        "mode.gain": float(fa["mode.gain"]),
        "mode.feedback_bits": int(fa["mode.feedback_bits"]),
    }
    assert re.search(r"For FA, .* from 2 trials .* unequal budgets", outcome.out)


def test_the_winner_stands_beside_other_runs_and_when_a_seed_of_it_fails(fa_run, monkeypatch):
    folder = fa_run(*TINY, "lr=0.05").folder
    step, steps = Step.__call__, iter(range(99))
    monkeypatch.setattr(Step, "__call__", lambda *a: 1 / 0 if next(steps) == 4 else step(*a))
    outcome = fa_run(*TINY, "lr=interval(1e-4,2e-3)", "search.trials=2", "seed=0,1", into=folder)
    (row,) = table(outcome)
    assert (outcome.status, row["n"], row["failed"], float(row["lr"]) < 0.05) == (1, "1", "1", True)
    assert "did not try are left out (1)" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"-m {RATES}", "needs search.trials"),
        (f"{RATES} search.trials=2", "Add -m"),
        ("-m lr=1,2 search.trials=2", "needs -m and an interval"),
        (f"-m {RATES} search.trials=2,3", "same budget"),
        (f"-m {RATES} search.trials=99999", "limits.jobs"),
        (f"-m {RATES} search.trials=2 val_fraction=0", "validation set"),
        ("-m lr=interval(2,1) search.trials=2", "up to a larger"),
        ("-m lr=interval(0,1) search.trials=2", "lr must be a number above 0"),
        ("-m lr=tag(log,interval(0,1)) search.trials=2", "above 0"),
        ("-m lr=tag(lg,interval(1,2)) search.trials=2", "only tag is log"),
        ("-m batch_size=interval(8,64) search.trials=2", "int(interval("),
        ("-m seed=int(interval(0,9)) search.trials=2", "averaged"),
        ("-m val_fraction=interval(0.1,0.2) search.trials=2", "measured on"),
        ("-m mode=BP mode.gain=interval(1,2) search.trials=2", "no effect on any row"),
    ],
)
def test_a_search_that_cannot_be_fair_is_refused(fa_run, arguments, message):
    assert message in fa_run.error("model.hidden=[4]", *arguments.split())


def test_further_seeds_take_the_winner_without_a_second_search(fa_run):
    command = (*TINY, RATES, "search.trials=2")
    folder = fa_run(*command, "seed=0").folder
    for seeds, runs in (("1", 3), ("2,0", 4)):
        outcome = fa_run(*command, f"seed={seeds}", into=folder)
        (row,) = table(outcome)
        assert (len(outcome.results), row["trials"], row["n"]) == (runs, "2", str(runs - 1))
    assert "seed=0, with trials" in fa_run.error(
        *command[:-1], "search.trials=3", "seed=5", into=folder
    )


@pytest.mark.parametrize(("swept", "status"), [(RATES.replace("=", ": "), 0), ("seed: 0,1", 2)])
def test_a_typed_rate_ends_a_presets_search_only_if_that_has_one(fa_run, tmp_path, swept, status):
    (preset := tmp_path / "conf" / "experiment" / "mine.yaml").parent.mkdir(parents=True)
    lines = ("# @package _global_", "hydra:", "  sweeper:", "    params:")
    preset.write_text("\n".join((*lines, f"      {swept}", "      search.trials: 3")))
    outcome = fa_run(*TINY, "experiment=mine", "lr=0.01", f"--config-dir={tmp_path}/conf")
    assert (outcome.status, len(outcome.results)) == (status, int(not status))
    assert ("needs -m and an interval" in outcome.err) == bool(status)


def test_all_factors_on_the_rate_are_tuned_by_one_name(fa_run):
    outcome = fa_run(*TINY, "lr_scale={fc1:0.5},{fc1:2}", "tune=[lr_scale]")
    best = max(outcome.results, key=lambda result: (result["val_accuracy"], -result["val_loss"]))
    assert len(outcome.results) == 2
    assert [float(row["test_accuracy"]) for row in outcome.table] == [best["test_accuracy"]]
