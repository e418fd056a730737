"""`stack=N` through fa-run."""

import subprocess

import pytest
from commands import FA_RUN, QUICK, USER_CONF, read_checkpoint, read_metrics
from nets import assert_same

from fa_runner.training.recorded.step import RecordedStep

SWEEP = ("-m", "seed=0,1", "model.hidden=[8]", "model.dropout=0.2", "batch_size=647", "epochs=3")


def numbers(record):
    return {key: value for key, value in record.items() if value and key != "seconds"}


def assert_same_runs(actual, expected):
    assert [r["folder"].name for r in actual] == [r["folder"].name for r in expected]
    for first, second in zip(actual, expected, strict=True):
        assert (first["status"], first["epochs"]) == (second["status"], second["epochs"])
        if first["status"] == "finished":
            assert_same(read_checkpoint(first)["model"], read_checkpoint(second)["model"], 1e-4)
            for mine, theirs in zip(read_metrics(first), read_metrics(second), strict=True):
                assert numbers(mine) == pytest.approx(numbers(theirs), rel=1e-3)


def test_a_stacked_sweep_has_the_folders_and_results_of_a_plain_one(fa_run):
    sweep = (*SWEEP, "mode=DRTP,F3", "lr=0.01,1e30", "loss=mse", "optimizer=sgd")
    stacked = fa_run(*sweep, "stack=4", "wandb.mode=offline")
    assert_same_runs(stacked.results, fa_run(*sweep).results)
    assert {(r["mode"], r["stacked"]) for r in stacked.results} == {("DRTP", 4), ("F3", 1)}
    assert {r["status"] for r in stacked.results} == {"finished", "diverged"}
    assert stacked.out.count("mode=F3 train singly, because it reads") == 1
    for result in stacked.results:
        assert list(stacked.folder.glob(f"wandb/offline-run-*-{result['wandb_id']}"))


@pytest.mark.parametrize("stack", [1, 3])
def test_a_stack_that_was_stopped_goes_on_stacked_or_singly(fa_run, monkeypatch, stack):
    step, steps = RecordedStep.__call__, iter(range(99))

    def interrupted(*args):
        if next(steps) == 3:
            raise KeyboardInterrupt
        return step(*args)

    with monkeypatch.context() as patch:
        patch.setattr(RecordedStep, "__call__", interrupted)
        patch.setattr("fa_runner.jobs.job._SAVING_SHARE", 1e9)
        stopped = fa_run(*SWEEP, "stack=2", "checkpoint_seconds=0")
    assert [result["status"] for result in stopped.results] == ["interrupted"] * 2
    longer = ("-m", "seed=0,1,2", *SWEEP[2:])  # the new run has to catch up first
    resumed = fa_run(*longer, f"stack={stack}", into=stopped.folder)
    assert resumed.out.count("resuming after epoch 1 and 1 step") == 2
    assert_same_runs(resumed.results, fa_run(*longer).results)


def test_a_member_whose_patience_runs_out_leaves_the_others_to_go_on(fa_run):
    sweep = (*SWEEP, "lr=1e-30,0.01", "patience=1")
    stacked = fa_run(*sweep, "stack=4").results
    assert {result["epochs"] for result in stacked} == {2, 3}
    assert_same_runs(stacked, fa_run(*sweep).results)


@pytest.mark.parametrize(
    "code",
    [
        "model=custom model._target_=stateful.Permuted",
        "loss={_target_:stateful.WarmingUp} model.hidden=[8]",
        "mode._target_=stateful.Normalised model.hidden=[8]",
    ],
)
def test_a_users_code_with_a_state_trains_as_it_does_alone(fa_run, code):
    sweep = ("-m", "--config-dir", USER_CONF, "seed=0,1", "batch_size=647", "epochs=2")
    sweep += ("optimizer=sgd", *code.split())
    plain, stacked = fa_run(*sweep), fa_run(*sweep, "stack=2")
    assert "train singly, because stateful." in stacked.out
    assert [result["stacked"] for result in stacked.results] == [1, 1]
    assert_same_runs(stacked.results, plain.results)
    if not code.startswith("loss"):  # beside which our own model is compiled
        compiled = fa_run(*sweep, "compile=true")
        assert "Nothing is compiled, because stateful." in compiled.out
        assert [r["test_loss"] for r in compiled.results] == [r["test_loss"] for r in plain.results]


def test_runs_that_could_not_be_stacked_after_all_say_that_they_were_not(fa_run, monkeypatch):
    monkeypatch.setattr("fa_runner.jobs.train.obstacle_to_stacking", lambda *_: None)
    outcome = fa_run(*SWEEP, "mode=F3", "stack=2")
    assert "2 runs train singly" in outcome.out
    assert [result["stacked"] for result in outcome.results] == [1, 1]


def test_a_search_is_stacked(fa_run):
    search = ("-m", *SWEEP[2:], "lr=tag(log,interval(1e-3,1e-1))", "search.trials=3")
    stacked = fa_run(*search, "stack=8").results
    assert [result["stacked"] for result in stacked] == [3] * 3
    assert_same_runs(stacked, fa_run(*search).results)


def test_a_stack_prints_none_of_pytorchs_warnings(fa_run):
    sweep = ("-m", "seed=0,1", "stack=2", "mode=FF", "model=cnn", "model.channels=[2]", "subset=50")
    done = subprocess.run([FA_RUN, *sweep, *QUICK], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
