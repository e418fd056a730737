"""Launchers and torchrun give what one process gives."""

import csv

import joblib
import pytest
import submitit
from commands import (
    QUICK,
    USER_CONF,
    on_two_ranks,
    read_checkpoint,
    read_results,
)
from nets import assert_same, in_zoo

SEARCH = ["lr=interval(0.01,0.1)", "search.trials=2", "seed=0,1"]


def table(folder):
    rows = csv.DictReader((folder / "comparison.csv").open(encoding="utf-8"))
    return [[row[key] for key in ("mode", "n", "test_accuracy", "test_loss")] for row in rows]


@pytest.mark.parametrize(
    ("launcher", "search"),
    [
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], SEARCH),
        (["hydra/launcher=submitit_local"], []),
    ],
)
@pytest.mark.zoo
def test_a_launcher_gives_the_same_table(fa_run, tmp_path, launcher, search):
    sweep = [
        "-m",
        "--config-dir",
        USER_CONF,
        "mode=bp,DRTP",
        "model=troubled",
        "dataset=blobs",
        "dataset.workers=1",
        *search,
    ]
    folder = tmp_path / "launched"
    outcome = fa_run(*sweep, *launcher, into=folder)
    assert outcome.status == 0, outcome.err
    share = max(1, joblib.cpu_count() // 2)
    assert {result["threads"] for result in read_results(folder)} == {share}
    # The number of threads decides the order of sums.
    assert table(folder) == table(fa_run(*sweep, f"threads={share}").folder)


@pytest.mark.parametrize("modes", ["DFA,KP,F3", *in_zoo("BP,FA,DRTP,DKP,WM,shallow,local,NDFA")])
@pytest.mark.zoo
def test_two_ranks_match_one_process(fa_run, tmp_path, modes):
    sweep = [
        "-m",
        f"mode={modes}",
        "preconditioner=kfac,none",
        "optimizer=sgd",
    ]
    sweep += [
        "model.hidden=[16,16]",
        "model.activation=tanh",
        "batch_size=301",
        "epochs=2",
        *QUICK[1:],
    ]
    sweep += ["++preconditioner.fisher=empirical"]
    assert on_two_ranks(*sweep).count("test %") == 1
    (folder,) = (tmp_path / "outputs").iterdir()
    for shared, alone in zip(read_results(folder), fa_run(*sweep).results, strict=True):
        assert (shared["ranks"], shared["folder"].name) == (2, alone["folder"].name)
        assert shared["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-4)
        for part in ("model", "rule"):
            assert_same(read_checkpoint(shared)[part], read_checkpoint(alone)[part], 1e-4)


def test_the_table_waits_for_slurms_other_jobs_when_one_is_lost(fa_run, monkeypatch):
    waited = []

    class Lost:
        def results(self):
            raise submitit.core.utils.UncompletedJobError("timed out")

        def wait(self):
            waited.append(self)

    monkeypatch.setattr(submitit.AutoExecutor, "map_array", lambda *args: [Lost(), Lost()])
    folder = fa_run("model.hidden=[4]").folder
    command = ("-m", "model.hidden=[4]", "seed=0,1", "hydra/launcher=submitit_local")
    outcome = fa_run(*command, into=folder)
    assert (outcome.status, len(waited), "1 job left no result" in outcome.out) == (1, 2, True)
