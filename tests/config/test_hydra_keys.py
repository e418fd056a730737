"""Hydra's own settings are honoured or refused."""

import os
import sys

import pytest
from commands import QUICK, read_results
from hydra.experimental.callback import Callback

from fa_runner.cli.run import main
from fa_runner.training.step import Step

SMALL = ("model.hidden=[4]", "batch_size=9999")
heard = []


class Listener(Callback):
    def __getattribute__(self, name):
        return lambda *args, config=None, **rest: heard.append(name)


@pytest.mark.parametrize(
    "arguments",
    ["hydra.run.dir=here/${seed}", "-m hydra.sweep.dir=here/0", "hydra.mode=MULTIRUN seed=0,1"],
)
def test_hydras_folder_stands_for_output_dir(fa_run, tmp_path, arguments):
    swept = ["hydra.sweep.dir=here/0"] * ("MULTIRUN" in arguments)
    assert main([*QUICK, *SMALL, *arguments.split(), *swept]) == 0
    assert len(read_results(tmp_path / "here" / "0")) == 1 + len(swept)
    assert [path.name for path in tmp_path.iterdir()] == ["here"]


def test_each_job_gets_its_environment(fa_run, monkeypatch):
    seen, step = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *a: seen.append(os.environ["MINE"]) or step(*a))
    assert fa_run("-m", *SMALL, "seed=4,5", "+hydra.job.env_set.MINE=s${hydra:job.num}").status == 0
    assert fa_run(*SMALL, "+hydra.job.env_set.MINE=all").status == 0
    assert (seen, "MINE" in os.environ) == (["s0", "s1", "all"], False)


@pytest.mark.parametrize(("flags", "kind"), [((), "run"), (("-m",), "multirun")])
def test_callbacks_are_called(fa_run, monkeypatch, flags, kind):
    monkeypatch.setitem(sys.modules, "listening", sys.modules[__name__])
    heard.clear()
    outcome = fa_run(*flags, *SMALL, "+hydra.callbacks.mine._target_=listening.Listener")
    assert outcome.result["status"] == "finished"
    assert heard == [f"on_{kind}_start", "on_job_start", "on_job_end", f"on_{kind}_end"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hydra.run.dir=a", "mean the same"),
        ("hydra.sweep.dir=a", "no effect without -m"),
        ("-m hydra.run.dir=a", "no effect with -m"),
        ("-m hydra.sweep.subdir=${seed}", "under runs/"),
        ("+hydra.callbacks.mine._target_=nowhere.Listener", "callbacks"),
        ("--lr=0.1", "write lr=0.1"),
        ("--batch-size 32", "write batch_size=32"),
        ("--fast", "Unknown flag --fast"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fa_run, arguments, message):
    assert message in fa_run.error(*SMALL, *arguments.split())
