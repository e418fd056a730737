"""Stacks through fa-run."""

import itertools
import subprocess

import pytest
from commands import FA_RUN, QUICK, USER_CONF, read_checkpoint, read_metrics
from nets import ALL_MODES, assert_same, in_zoo

from fa_runner.config.sources import start_hydra
from fa_runner.config.sweep import plan_sweep
from fa_runner.jobs.stacks import stacks_of
from fa_runner.store.folder import RunFolder
from fa_runner.training.measures import Measures
from fa_runner.training.recorded.step import RecordedStep

SWEEP = ("-m", "seed=0,1", "model.hidden=[8]", "model.dropout=0.2", "batch_size=647", "epochs=3")


def numbers(record):
    return {key: value for key, value in record.items() if value and key != "seconds"}


def assert_same_record(actual, expected, is_ep):
    """An angle of a thousandth of a degree is all rounding. EP divides that by its nudge."""
    assert actual.keys() == expected.keys()
    for key in actual.keys() - {"seconds"}:
        rounding = 1e-3 if "angle" in key else 1e-12
        if key == "rule/unrest" or (is_ep and "angle" in key):
            rounding = 0.02
        if expected[key] is None:
            assert actual[key] is None, key
        else:
            assert actual[key] == pytest.approx(expected[key], rel=1e-3, abs=rounding), key


def assert_same_runs(actual, expected):
    assert [r["folder"].name for r in actual] == [r["folder"].name for r in expected]
    for first, second in zip(actual, expected, strict=True):
        assert (first["status"], first["epochs"]) == (second["status"], second["epochs"])
        if first["status"] == "finished":
            assert_same(read_checkpoint(first)["model"], read_checkpoint(second)["model"], 1e-4)
            for mine, theirs in zip(read_metrics(first), read_metrics(second), strict=True):
                assert_same_record(mine, theirs, is_ep=first["mode"] == "EP")


def test_a_stacked_sweep_has_the_folders_and_results_of_a_plain_one(fa_run):
    sweep = (*SWEEP, "mode=DRTP,F3", "lr=0.01,1e30", "loss=mse", "optimizer=sgd")
    stacked = fa_run(*sweep, "stack=4", "wandb.mode=offline")
    assert_same_runs(stacked.results, fa_run(*sweep, "stack=1").results)
    assert {(r["mode"], r["stacked"]) for r in stacked.results} == {("DRTP", 4), ("F3", 4)}
    assert {r["status"] for r in stacked.results} == {"finished", "diverged"}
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
    assert_same_runs(stacked, fa_run(*sweep, "stack=1").results)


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


def test_runs_that_could_not_be_stacked_after_all_say_that_they_were_not(fa_run):
    outcome = fa_run(*SWEEP, "optimizer._target_=torch.optim.Adamax", "stack=2")
    assert "2 runs train singly" in outcome.out
    assert [result["stacked"] for result in outcome.results] == [1, 1]


@pytest.mark.zoo
@pytest.mark.parametrize("mode", ALL_MODES)
def test_each_rule_at_its_defaults_is_stacked_and_ends_as_it_does_alone(fa_run, monkeypatch, mode):
    monkeypatch.setattr("fa_runner.jobs.stacks.LEAST_SAVED_STEPS", 0)
    monkeypatch.setattr("fa_runner.training.recorded.measures.LEAST_ANGLES", 0)
    sweep = ("-m", f"mode={mode}", "seed=0,1", "model.hidden=[16,16]", "subset=400", "epochs=2")
    stacked = fa_run(*sweep, "threads=1")
    assert [result["stacked"] for result in stacked.results] == [2, 2], stacked.out
    assert_same_runs(stacked.results, fa_run(*sweep, "threads=1", "stack=1").results)


def fussy(output, targets):
    if output.abs().max() > 100:
        raise OverflowError("too large")
    return 0.0


def test_an_error_in_one_runs_metric_leaves_the_others_in_their_stack(fa_run):
    sweep = (*SWEEP, "optimizer=sgd", "lr=1e4,0.01", f"metric={{_target_:{__name__}.fussy}}")
    stacked = fa_run(*sweep, "stack=4")
    ends = {(r["lr"], r["status"], r["error"], r["stacked"]) for r in stacked.results}
    assert ends == {(1e4, "failed", "OverflowError: too large", 4), (0.01, "finished", None, 4)}
    assert "singly" not in stacked.out
    assert_same_runs(stacked.results, fa_run(*sweep, "stack=1").results)


def test_an_error_in_the_first_runs_angles_leaves_the_others_to_go_on(fa_run, monkeypatch):
    sweep = (*SWEEP, "alignment.every=1")
    angles, calls = Measures.angles, itertools.count()
    alone = fa_run(*sweep, "stack=1").results
    monkeypatch.setattr(Measures, "angles", lambda m: 1 / 0 if next(calls) == 2 else angles(m))
    failed, other = fa_run(*sweep, "stack=2").results
    assert (failed["error"], other["stacked"]) == ("ZeroDivisionError: division by zero", 2)
    assert_same_runs([other], alone[1:])


@pytest.mark.parametrize("seconds", [0, 999])
def test_after_an_error_in_the_shared_step_each_run_goes_on_alone(fa_run, monkeypatch, seconds):
    step, steps = RecordedStep.__call__, itertools.count()

    def failing(*args):
        sums = step(*args)
        if next(steps) == 3:
            raise RuntimeError("out of memory")
        return sums

    monkeypatch.setattr(RecordedStep, "__call__", failing)
    outcome = fa_run(*SWEEP, "stack=2", f"checkpoint_seconds={seconds}", "wandb.mode=offline")
    assert (outcome.status, outcome.err) == (0, "")
    assert "because their shared step raises RuntimeError: out of memory." in outcome.out
    assert ("resuming after epoch 1" in outcome.out) == (not seconds)
    assert len(list(outcome.folder.glob("wandb/offline-run-*"))) == 3  # with the table's
    assert_same_runs(outcome.results, fa_run(*SWEEP, "stack=1").results)


def test_an_automatic_stack_that_cannot_be_built_says_why(fa_run, monkeypatch):
    def failing(*args):
        raise RuntimeError("no batching rule for aten::odd")

    monkeypatch.setattr("fa_runner.jobs.stacks.LEAST_SAVED_STEPS", 0)
    monkeypatch.setattr("fa_runner.training.recorded.step.make_batchable", failing)
    outcome = fa_run(*SWEEP, "threads=1")
    assert "building their stack raises RuntimeError: no batching rule for aten::odd" in outcome.out
    assert [(r["status"], r["stacked"]) for r in outcome.results] == [("finished", 1)] * 2


def test_a_search_is_stacked(fa_run):
    search = ("-m", *SWEEP[2:], "lr=tag(log,interval(1e-3,1e-1))", "search.trials=3")
    stacked = fa_run(*search, "stack=8").results
    assert [result["stacked"] for result in stacked] == [3] * 3
    assert_same_runs(stacked, fa_run(*search).results)


@pytest.mark.zoo
def test_a_stack_prints_none_of_pytorchs_warnings(fa_run):
    sweep = ("-m", "seed=0,1", "stack=2", "mode=FF", "model=cnn", "model.channels=[2]", "subset=50")
    done = subprocess.run([FA_RUN, *sweep, *QUICK], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("settings", "workers", "sizes"),
    [
        ("mode=BP,DFA seed=0,1,2", 1, [3, 3]),
        ("seed=range(40) model.hidden=[8]", 1, [20, 20]),
        ("mode=BP,DFA seed=range(6)", 3, [3, 3, 6]),
        ("seed=0,1,2", 8, [1, 1, 1]),
        ("seed=range(6) limits.memory_mb=50", 1, [3, 3]),
        ("seed=0,1,2 epochs=1", 1, [1, 1, 1]),
        ("seed=0,1,2 model.hidden=[2000,2000]", 1, [1, 1, 1]),
        ("seed=0,1,2 preconditioner=kfac", 1, [1, 1, 1]),
        ("seed=0,1,2 model.hidden=[2000,2000] device=cuda", 1, [3]),
        ("seed=0,1,2 model=cnn device=cuda", 1, [1, 1, 1]),
        ("seed=0,1,2 model=lstm device=cuda", 1, [1, 1, 1]),
        ("seed=0,1,2 stack=2", 8, [1, 2]),
    ],
)
def test_the_size_of_a_stack_follows_from_the_config(settings, workers, sizes):
    jobs = plan_sweep(start_hydra(None), ["device=cpu", *settings.split()], True, "unused").jobs
    assert [len(stack) for stack in stacks_of(jobs, workers)] == sizes


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ("seed=range(16) stack=16", [8, 8]),
        ("seed=range(8) stack=5", [2, 2, 2, 2]),
        ("seed=range(6) stack=16", [3, 3]),
    ],
)
def test_two_workers_together_hold_no_more_runs_than_were_asked_for(settings, sizes):
    jobs = plan_sweep(start_hydra(None), ["device=cpu", *settings.split()], True, "unused").jobs
    assert [len(stack) for stack in stacks_of(jobs, workers=2, shared_by=2)] == sizes


@pytest.mark.parametrize("saves", [4, *in_zoo(7)])  # amid the second and the last round
def test_a_stack_that_is_killed_as_it_saves_goes_on_to_the_same_bits(fa_run, monkeypatch, saves):
    monkeypatch.setattr("fa_runner.jobs.stacks.LEAST_SAVED_STEPS", 0)
    sweep = (*SWEEP, "seed=0,1,2", "model.hidden=[37]", "batch_size=2000", "checkpoint_seconds=0")
    whole, save, count = fa_run(*sweep).results, RunFolder.save_checkpoint, itertools.count()

    def killed(*args):
        if next(count) == saves:
            raise KeyboardInterrupt
        return save(*args)

    monkeypatch.setattr(RunFolder, "save_checkpoint", killed)
    resumed = fa_run(*sweep, into=fa_run(*sweep).folder).results
    for ours, theirs in zip(resumed, whole, strict=True):
        assert_same(read_checkpoint(ours)["model"], read_checkpoint(theirs)["model"], 0)
        assert list(map(numbers, read_metrics(ours))) == list(map(numbers, read_metrics(theirs)))
    assert [result["stacked"] for result in (*whole, *resumed[1:])] == [3] * 5
