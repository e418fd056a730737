"""A sweep of small runs shares the cores unasked, with the results that one core gives."""

import os
import signal
import sys
import time

import psutil
import pytest
import torch
from commands import CAN_FORK, QUICK, Process, read_checkpoint, read_results
from nets import assert_same, in_zoo

from fa_runner.config.sources import start_hydra
from fa_runner.config.sweep import plan_sweep
from fa_runner.jobs.stacks import workers_for
from fa_runner.jobs.workers import available_workers
from fa_runner.store.folder import RunFolder

SWEEP = ("-m", "mode=BP,DFA", "seed=0,1", "model.hidden=[8]", "model.dropout=0.2", "epochs=3")
SWEEP += ("batch_size=647", "alignment.every=0")
forks = pytest.mark.skipif(not CAN_FORK, reason="needs a forked command")


@pytest.fixture
def on_one_core(fa_run, monkeypatch):
    """The weights that one process gives. Later commands have two workers."""
    monkeypatch.setattr("fa_runner.jobs.stacks.LEAST_SAVED_STEPS", 0)
    found = weights(fa_run(*SWEEP).results)
    monkeypatch.setattr("fa_runner.jobs.launch.available_workers", lambda: 2)
    return found


def weights(results):
    return [read_checkpoint(result)["model"] for result in results]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has workers")
@pytest.mark.parametrize(
    ("has_gpu", "quota", "workers"), [(False, 8, 4), (True, 8, 1), (False, 1, 1)]
)
def test_nothing_is_forked_beyond_the_cpu_quota_or_with_a_gpu(monkeypatch, has_gpu, quota, workers):
    monkeypatch.setattr("joblib.cpu_count", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: has_gpu)
    assert available_workers() == workers


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        ("mode=BP,DFA seed=0,1,2", 4),
        ("seed=0", 1),
        ("mode=BP,DFA epochs=1", 1),
        ("mode=BP,DFA seed=0,1,2 threads=2", 1),
        ("mode=BP,DFA seed=0,1,2 stack=1", 1),
        ("seed=range(16) stack=16", 4),
        ("seed=range(16) stack=5", 2),
        ("seed=range(16) stack=3", 1),
        ("seed=0,1,2 model.hidden=[8],[2000,2000]", 1),
        ("mode=BP,DFA seed=0,1,2 limits.memory_mb=50", 1),
    ],
)
def test_the_number_of_workers_follows_from_the_config(settings, workers):
    jobs = plan_sweep(start_hydra(None), ["device=cpu", *settings.split()], True, "unused").jobs
    assert workers_for(jobs, cores=4) == workers


@forks
def test_workers_give_the_bits_of_one_process_and_log_each_run(on_one_core):
    done = Process(*SWEEP, "wandb.mode=offline", "output_dir=shared").wait()
    assert (done.status, done.err) == (0, "")
    assert done.out.count("finished: test") == 4
    for result in (results := read_results("shared")):
        assert list(result["folder"].parents[1].glob(f"wandb/offline-run-*-{result['wandb_id']}"))
    assert_same(weights(results), on_one_core, 0)


@forks
@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        (os.getppid, signal.SIGKILL, -signal.SIGKILL),
        *in_zoo((os.getppid, signal.SIGINT, 130), (os.getpid, signal.SIGKILL, 1)),
    ],
)
def test_a_stopped_command_or_worker_leaves_no_process_and_goes_on_to_the_same_bits(
    fa_run, on_one_core, monkeypatch, tmp_path, victim, number, status
):
    command, save = (*SWEEP, *QUICK[1:], "checkpoint_seconds=0"), RunFolder.save_checkpoint

    def save_and_stop(folder, *args):
        (tmp_path / f"{os.getpid()}.pid").touch()
        saved = save(folder, *args)
        if folder.path.name.startswith("DFA"):
            os.kill(victim(), number)
            time.sleep(60)
        return saved

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_checkpoint", save_and_stop)
        stopped = Process(*command, "output_dir=out").wait()
    assert stopped.status == status
    assert ("2 jobs left no result" in stopped.out + stopped.err) == (status == 1)
    pids = {int(path.stem) for path in tmp_path.glob("*.pid")}
    workers = [process for process in psutil.process_iter() if process.pid in pids]
    alive = psutil.wait_procs(workers, timeout=1)[1]
    assert pids
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    monkeypatch.setattr("fa_runner.jobs.launch.available_workers", lambda: 1)
    resumed = fa_run(*command, into=tmp_path / "out")
    assert (resumed.status, "resuming after epoch" in resumed.out) == (0, True)
    assert_same(weights(resumed.results), on_one_core, 0)


@pytest.mark.parametrize(
    ("choice", "threads"),
    [
        ("model.hidden=[16]", 1),
        ("model.hidden=[16] threads=4", 1),
        ("model.hidden=[16] preconditioner=kfac", 4),
        ("model.hidden=[500,500] batch_size=256", 4),
    ],
)
def test_only_a_step_of_small_operations_gets_one_thread(fa_run, monkeypatch, choice, threads):
    counts = [4]  # real threads would keep later tests from forking
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr("joblib.cpu_count", lambda: 4)
    (result,) = fa_run(*QUICK, "subset=256", *choice.split()).results
    assert (min(counts), counts[-1], result["threads"]) == (threads, 4, 4)
