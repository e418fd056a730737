"""Nothing is lost to a signal, a crash, a full disk or a second process."""

import errno
import gc
import itertools
import json
import os
import re
import shlex
import signal
import sys
import zipfile
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from commands import QUICK, USER_CONF, Process, read_checkpoint, read_metrics, read_results
from nets import ALL_MODES, assert_same, in_zoo

import fa_runner
from fa_runner.jobs.process import program
from fa_runner.store import checkpoints
from fa_runner.store.checkpoints import looks_whole
from fa_runner.store.folder import RunFolder
from fa_runner.training import best
from fa_runner.training.step import Step
from fa_runner.training.tasks import Task

TROUBLED = ("--config-dir", USER_CONF, "model=troubled")
WITH_STATE = ("WM", "F3", "FDFA", "NDFA", "DTP", "FF", "SoftHebb")


def outcome_of(result):
    timeless = [
        {k: v for k, v in record.items() if k != "seconds"} for record in read_metrics(result)
    ]
    saved = read_checkpoint(result)
    scores = [
        result[key] for key in ("status", "test_accuracy", "test_loss", "best_epoch", "angles")
    ]
    return (scores, timeless), [saved[key] for key in ("model", "best_model", "rule")]


def stop_at(monkeypatch, count, error):
    step, steps = Step.__call__, iter(range(999))

    def stopping(*args):
        if next(steps) == count:
            raise error
        return step(*args)

    monkeypatch.setattr(Step, "__call__", stopping)


def assert_same_runs(actual, expected):
    assert [r["folder"].name for r in actual] == [r["folder"].name for r in expected]
    for first, second in zip(map(outcome_of, actual), map(outcome_of, expected), strict=True):
        assert first[0] == second[0]
        assert_same(first[1], second[1], 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, *in_zoo(signal.SIGTERM, signal.SIGINT)])
def test_a_killed_sweep_goes_on_to_the_unbroken_results(fa_run, tmp_path, number):
    sweep = ["-m", "mode=BP,noisyDFA,F3", *TROUBLED, "preconditioner=kfac", "checkpoint_seconds=0"]
    sweep += ["epochs=3", *QUICK[1:], "alignment.every=7", f"threads={torch.get_num_threads()}"]
    done = Process(*sweep, STOP_WITH=str(int(number)), STOP_AT_JOB="2").wait()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert [result["status"] for result in read_results(folder)] == ["finished", "interrupted"]
    if number != signal.SIGKILL:
        assert done.status == 128 + number
        assert shlex.split(done.err.splitlines()[-1]) == [
            "fa-run",
            *sweep,
            f"output_dir={folder}",
        ]
    resumed = fa_run(*sweep, into=folder)
    assert "already finished" in resumed.out
    assert "resuming after epoch 1" in resumed.out
    assert_same_runs(resumed.results, fa_run(*sweep).results)


@pytest.mark.parametrize(
    "choice",
    [
        *(f"mode={mode}" for mode in WITH_STATE),
        *in_zoo(*(f"mode={mode}" for mode in ALL_MODES if mode not in WITH_STATE)),
        *in_zoo("mode=BP mode.checkpoint=true"),
        "mode=KP optimizer=muon",
        "mode=KP preconditioner=kfac",
        "optimizer=rmsprop dataset.crop=1 val_fraction=0",
    ],
)
def test_every_rule_resumes_bit_for_bit(fa_run, monkeypatch, choice):
    command = (*choice.split(), *TROUBLED, "epochs=3", "batch_size=300", "checkpoint_seconds=0")
    stop_at(monkeypatch, 7, KeyboardInterrupt)
    stopped = fa_run(*command)
    assert stopped.status == 130
    assert_same_runs(fa_run(*command, into=stopped.folder).results, fa_run(*command).results)


def test_mezo_in_place_resumes_bit_for_bit_and_keeps_no_state(fa_run, monkeypatch):
    command = ("mode=MeZO", "model.hidden=[1100,1100]", "subset=200", "epochs=2", "lr=1e-4")
    command += ("checkpoint_seconds=0",)
    stop_at(monkeypatch, 5, KeyboardInterrupt)
    stopped = fa_run(*command)
    assert read_checkpoint(stopped.results[0])["optimizer"]["state"] == {}
    assert_same_runs(fa_run(*command, into=stopped.folder).results, fa_run(*command).results)


@pytest.fixture
def peaks_early(monkeypatch):
    """A command whose best epoch is the third of five."""
    monkeypatch.setattr(Task, "merit", lambda _, record: -abs(record["epoch"] - 3))
    return (*TROUBLED, "epochs=5", "batch_size=650", "checkpoint_seconds=0")


def count_as_large(monkeypatch):
    monkeypatch.setattr(best, "_MOST_COPIED_BYTES", 0)
    monkeypatch.setattr(checkpoints, "_MAPPED_BYTES", 1)


def assert_keeps_only_the_best(result, expected):
    assert [path.name for path in result["folder"].glob("*.pt")] == ["checkpoint.pt"]
    assert result["checkpoint_saved"]
    assert not {"model", "optimizer"} & read_checkpoint(result).keys()
    for key in ("test_loss", "best_epoch", "angles", "moved"):
        assert result[key] == expected[key]
    loaded = fa_runner.load_model(result["folder"]).state_dict()
    assert_same(loaded, read_checkpoint(expected)["best_model"], 0)


@pytest.mark.parametrize("was_large", [True, False])
@pytest.mark.parametrize("val_fraction", [0.1, 0])
def test_a_large_models_best_epoch_waits_on_the_disk(
    fa_run, monkeypatch, peaks_early, val_fraction, was_large
):
    """One that was not large stands for a checkpoint of an earlier release."""
    command = (*peaks_early, f"val_fraction={val_fraction}")
    small = fa_run(*command).result
    assert "optimizer" not in read_checkpoint(small)
    assert small["best_epoch"] == (3 if val_fraction else 5)
    if was_large:
        count_as_large(monkeypatch)
    stop_at(monkeypatch, 9, KeyboardInterrupt)
    stopped = fa_run(*command)
    folder = stopped.results[0]["folder"]
    assert len(list(folder.glob("best-*.pt"))) == (was_large and val_fraction > 0)
    fa_runner.load_model(folder)
    count_as_large(monkeypatch)
    resumed = fa_run(*command, into=stopped.folder)
    assert "resuming" in resumed.out
    assert_keeps_only_the_best(resumed.result, small)
    assert "skipped" in fa_run(*command, into=stopped.folder).out


def test_a_best_epoch_that_misses_the_disk_costs_no_result(fa_run, monkeypatch, peaks_early):
    small = fa_run(*peaks_early).result
    replacing = checkpoints.replacing

    @contextmanager
    def full_at_the_best(path):
        with replacing(path) as file:
            full = mock.Mock(**{"write.side_effect": OSError(errno.ENOSPC, "No space left")})
            yield full if path.name == f"best-{small['best_epoch']}.pt" else file

    count_as_large(monkeypatch)
    with mock.patch.object(checkpoints, "replacing", full_at_the_best):
        first = fa_run(*peaks_early)
    assert "No space left" in first.err
    assert first.result["test_loss"] == small["test_loss"]
    with pytest.raises(fa_runner.SetupError, match="does not hold the model"):
        fa_runner.load_model(first.result["folder"])
    again = fa_run(*peaks_early, into=first.folder)
    assert "resuming" in again.out
    assert_keeps_only_the_best(again.result, small)


@pytest.mark.zoo
def test_a_crash_and_a_divergence_still_leave_the_table(fa_run):
    gc.collect()  # what other tests have left
    outcome = fa_run("-m", *TROUBLED, "model.trouble=crash,diverge,none")
    by_trouble = {result["config"]["model"]["trouble"]: result for result in outcome.results}
    statuses = {trouble: result["status"] for trouble, result in by_trouble.items()}
    assert (outcome.status, statuses) == (
        1,
        {"crash": "failed", "diverge": "diverged", "none": "finished"},
    )
    assert by_trouble["crash"]["error"].startswith("KeyError")
    assert "user_code.py" in by_trouble["crash"]["traceback"]
    assert "[red]$x_1$" in outcome.out
    for path in outcome.folder.glob("runs/*/*.json*"):
        assert "NaN" not in path.read_text()
    table = (outcome.folder / "comparison.md").read_text(encoding="utf-8")
    assert "0 (1 failed)" in table
    assert "0 (1 diverged)" in table
    troubled = sys.modules["user_code"].Troubled
    assert not [thing for thing in gc.get_objects() if type(thing) is troubled]
    assert (
        fa_run(*TROUBLED, "model.trouble=diverge", "preconditioner=kfac").result["status"]
        == "diverged"
    )


def test_two_processes_share_one_output_dir(fa_run, tmp_path):
    sweep = ["-m", "seed=0,1,2", *TROUBLED, "epochs=10", *QUICK[1:], "threads=1"]
    processes = [Process(*sweep, f"output_dir={tmp_path / 'shared'}") for _ in range(2)]
    outcomes = [process.wait() for process in processes]
    printed = "".join(outcome.out for outcome in outcomes)
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert (printed.count("finished: test"), printed.count("already finished")) == (3, 3)
    for result in read_results(tmp_path / "shared"):
        assert [r["epoch"] for r in read_metrics(result) if "lr" in r] == list(range(1, 11))


def test_a_full_disk_costs_no_result(fa_run, monkeypatch, tmp_path):
    step, fsync = Step.__call__, os.fsync

    def full_until_the_reserve_is_freed(descriptor):
        if list(tmp_path.glob("out*/runs/*/.reserve")):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    def filling(*args):
        monkeypatch.setattr(os, "fsync", full_until_the_reserve_is_freed)
        return step(*args)

    monkeypatch.setattr(Step, "__call__", filling)
    outcome = fa_run(*TROUBLED)
    assert "checkpoint.pt: No space left on device" in outcome.err
    assert outcome.result["test_accuracy"] > 0
    assert not list(outcome.result["folder"].glob(".*.partial"))


def test_a_checkpoint_that_a_full_disk_left_behind_is_not_the_reported_model(fa_run, monkeypatch):
    command = (*TROUBLED, "epochs=3", "batch_size=9999", "val_fraction=0", "checkpoint_seconds=0")
    save, saves = RunFolder.save_checkpoint, iter([True, False, False])
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_checkpoint", lambda *a: next(saves) and save(*a))
        first = fa_run(*command)
    reported = first.result
    with pytest.raises(fa_runner.SetupError, match=r"after epoch 1.*model of epoch 3"):
        fa_runner.load_model(reported["folder"])
    stop_at(monkeypatch, 1, KeyboardInterrupt)
    assert fa_run(*command, into=first.folder).results == [reported]  # the result is kept meanwhile
    assert fa_run(*command, into=first.folder).result["test_loss"] == reported["test_loss"]
    assert_same(fa_runner.load_model(reported["folder"]).state_dict(), fa_run(*command).weights, 0)


def damaged(content, how):
    middle = len(content) // 2
    flipped = bytes(255 - byte for byte in content[middle : middle + 200])
    return {
        "empty": b"",
        "cut short": content[:-100],
        "flipped": content[:middle] + flipped + content[middle + 200 :],
    }[how]


@pytest.mark.parametrize("how", ["empty", "cut short", "flipped"])
def test_a_finished_run_with_a_damaged_checkpoint_is_trained_again(fa_run, monkeypatch, how):
    command = (*TROUBLED, "epochs=3", "batch_size=9999", "val_fraction=0", "checkpoint_seconds=0")
    first = fa_run(*command)
    weights, path = first.weights, first.result["folder"] / "checkpoint.pt"
    path.write_bytes(damaged(path.read_bytes(), how))
    stop_at(monkeypatch, 1, KeyboardInterrupt)  # which leaves a whole checkpoint of epoch 1
    assert "trained again" in fa_run(*command, into=first.folder).out
    assert "resuming after epoch 1" in fa_run(*command, into=first.folder).out
    assert_same(fa_runner.load_model(path.parent).state_dict(), weights, 0)
    assert "skipped" in fa_run(*command, into=first.folder).out


def test_a_large_checkpoint_is_not_read_for_a_skip(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.pt"
    torch.save({"format": 3, "model": torch.zeros(2**23)}, path)
    read, counts = zipfile.ZipExtFile.read, []

    def counting(*args):
        counts.append(len(content := read(*args)))
        return content

    monkeypatch.setattr(zipfile.ZipExtFile, "read", counting)
    assert looks_whole(tmp_path)
    assert 0 < sum(counts) < 2**12
    os.truncate(path, 2**24)
    assert not looks_whole(tmp_path)


def test_a_zeroed_block_is_noticed_and_the_run_can_be_trained_again(fa_run, monkeypatch):
    def damage(result):
        path, weight = result["folder"] / "checkpoint.pt", "layers.1.weight"
        block = read_checkpoint(result)["best_model"][weight].numpy().tobytes()[:512]
        path.write_bytes(path.read_bytes().replace(block, bytes(512)))
        return path

    command = (*TROUBLED, "epochs=2", "batch_size=700", "checkpoint_seconds=0")
    first = fa_run(*command)
    path = damage(first.result)
    with pytest.raises(fa_runner.SetupError, match=r"checksum.*delete the file"):
        fa_runner.load_model(path.parent)
    path.unlink()
    assert "trained again" in fa_run(*command, into=first.folder).out
    stop_at(monkeypatch, 3, KeyboardInterrupt)
    stopped = fa_run(*command)
    damage(stopped.results[0])
    assert "starts again" in fa_run(*command, into=stopped.folder).err
    assert_same_runs(stopped.results, first.results)


def test_a_run_resumes_within_its_first_epoch_but_not_on_other_ranks(fa_run, monkeypatch):
    command = (*TROUBLED, "batch_size=300", "checkpoint_seconds=0", "mode=noisyDFA")
    stop_at(monkeypatch, 1, KeyboardInterrupt)
    stopped = fa_run(*command)
    path = stopped.results[0]["folder"] / "result.json"
    record = path.read_text()
    path.write_text(record.replace('"ranks": 1', '"ranks": 2'))
    assert "torchrun --nproc-per-node=2" in fa_run.error(*command, into=stopped.folder)
    path.write_text(record)
    assert "resuming after epoch 0 and 1 step" in fa_run(*command, into=stopped.folder).out
    assert_same_runs(stopped.results, fa_run(*command).results)


def test_a_trial_that_slurm_times_out_is_interrupted_and_the_search_waits(fa_run, monkeypatch):
    from submitit.core.utils import UncompletedJobError

    command = ("-m", *TROUBLED, "batch_size=9999", "lr=interval(0.1,0.2)", "search.trials=2")
    command += ("seed=0,1", "hydra.sweeper.max_batch_size=9")  # through a launcher
    stop_at(monkeypatch, 0, UncompletedJobError("Job not requeued: timed-out too many times."))
    stopped = fa_run(*command)
    statuses = sorted(result["status"] for result in stopped.results)
    assert (stopped.status, statuses) == (1, ["finished", "interrupted"])
    assert "The search waits" in stopped.err


def test_the_hint_under_torchrun_names_torchrun_once(monkeypatch):
    for name, value in {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 0, "RANK": 0}.items():
        monkeypatch.setenv(name, str(value))
    assert shlex.join(program(["lr=1"])) == "torchrun --nnodes=2 --nproc-per-node=2 -m fa_runner"
    monkeypatch.setenv("RANK", "2")
    assert program(["lr=1"]) is None


def test_a_redirected_log_has_two_lines_a_run(fa_run):
    command = (*TROUBLED, "epochs=9", "batch_size=9999")
    lines = [
        len(fa_run("-m", *command, seeds).out.splitlines()) for seeds in ("seed=0,1", "seed=0,1,2")
    ]
    assert lines[1] - lines[0] == 2
    assert re.findall(r"epoch (\d+)/9", fa_run(*command).out) == ["1", "2", "4", "8", "9"]


def test_newer_and_damaged_files_are_refused_and_kept(fa_run):
    first = fa_run(*TROUBLED)
    folder = first.result["folder"]
    torch.save({"format": 4}, folder / "checkpoint.pt")
    with pytest.raises(fa_runner.SetupError, match=r"format 4.*Upgrade"):
        fa_runner.load_model(folder)
    (folder / "checkpoint.pt").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(fa_runner.SetupError, match="damaged"):
        fa_runner.load_model(folder)
    (folder / "result.json").write_text(json.dumps({"format": 4}))
    assert "Upgrade fa-runner" in fa_run.error(*TROUBLED, into=first.folder)
    assert json.loads((folder / "result.json").read_text()) == {"format": 4}


def test_ctrl_c_in_the_middle_of_a_file_is_an_interruption(tmp_path, monkeypatch):
    calls = itertools.count()

    def write(self, content):
        if next(calls) == 8:
            raise KeyboardInterrupt
        return len(content)

    monkeypatch.setattr(checkpoints._Writer, "write", write)
    with pytest.raises(KeyboardInterrupt):
        checkpoints.write(tmp_path / "checkpoint.pt", {"model": [torch.ones(9) for _ in range(9)]})
    assert not list(tmp_path.iterdir())
