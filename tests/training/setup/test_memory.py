import contextlib
import math
import sys

import numpy as np
import psutil
import pytest
import torch
from loops import loop_on, settings_for

from fa_runner.errors import SetupError
from fa_runner.rules.feedback import Distribution
from fa_runner.training.setup import memory

CLASSES = ("dataset=npz", "dataset.task=classification")
ROWS = np.random.default_rng(0).random((5000, 2), dtype=np.float32)


def test_evaluation_batches_are_sized_by_the_widest_layer(tmp_path):
    np.savez(tmp_path / "d.npz", x=ROWS, y=ROWS[:, 0] > 0.5)
    overrides = ("dataset=npz", f"dataset.path={tmp_path / 'd.npz'}", "model.hidden=[2048]")
    loop, seen = loop_on(torch.device("cpu"), *overrides), []
    loop.parts.model.fc1.register_forward_hook(lambda _, args, output: seen.append(output.shape))
    loop.measures.scores(loop.splits)
    assert (sum(shape[0] for shape in seen), max(seen).numel()) == (1000 + 400, 2**19)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("mode=F3", "(F3's stored errors 27 MiB"),
        ("mode=WM mode.mirror_samples=1000000000", "(the noise of mode.mirror_samples"),
        ("batch_size=3000 model.hidden=[1000,4]", "(the activations of batch_size samples"),
        ("mode=BP model.hidden=[2000]", "(the weights"),
        ("limits.memory_mb=0.1", "d.npz needs about"),
    ],
)
def test_what_cannot_fit_is_refused_by_name(fa_run, tmp_path, overrides, cause):
    np.savez(tmp_path / "d.npz", x=ROWS, y=np.arange(5000) % 1000)
    given = {"dataset.path": "d.npz", "model.hidden": "[4,4]", "limits.memory_mb": 20}
    given |= dict(override.split("=") for override in overrides.split())
    message = fa_run.error(*CLASSES, *(f"{key}={value}" for key, value in given.items()))
    assert cause in message
    assert "limits.memory_mb" in message


@pytest.mark.parametrize("mode", ["DFA", "DKP"])
def test_feedback_is_refused_before_it_is_drawn(fa_run, tmp_path, monkeypatch, mode):
    np.savez(tmp_path / "d.npz", x=ROWS, y=np.arange(5000) % 1000)
    drawn, draw = [], Distribution.draw
    monkeypatch.setattr(Distribution, "draw", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    sizes = ("model.hidden=[4000,4]", "limits.memory_mb=20", f"mode={mode}")
    assert "(the feedback" in fa_run.error(*CLASSES, "dataset.path=d.npz", *sizes)
    assert [matrix.is_meta for matrix in drawn] == [True, True]


@pytest.mark.parametrize(
    ("overrides", "fits"),
    [
        ("mode=BP", False),
        ("mode=BP optimizer=sgd optimizer.momentum=0", True),
        ("mode=shallow", True),
        ("mode=MeZO", True),
    ],
)
def test_the_check_counts_only_the_gradients_and_moments_that_exist(overrides, fits):
    """The weights take 8.4 MB."""
    job = ("model.hidden=[1030,1030,1030]", "batch_size=8", "limits.memory_mb=24")
    with contextlib.nullcontext() if fits else pytest.raises(SetupError, match="the weights"):
        loop_on(torch.device("cpu"), *job, *overrides.split())


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        (
            "0::/slurm/job/step",
            {
                "slurm/memory.max": 900,
                "slurm/job/memory.max": 500,
                "slurm/job/step/memory.max": "max",
            },
            500,
        ),
        (
            "5:cpu:/other\n4:memory:/slurm/job\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63,
                "memory/slurm/job/memory.limit_in_bytes": 700,
                "memory/other/memory.limit_in_bytes": 100,
            },
            700,
        ),
        # A container may see its own group as the root, under the name that the host gives it.
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 300}, 300),
        ("0::/job", {"other/memory.max": 100}, math.inf),
    ],
)
def test_a_cgroups_limit_is_the_least_along_its_own_path(tmp_path, membership, files, limit):
    for name, content in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.cgroup_limit(tmp_path / "cgroup", tmp_path) == limit


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what a process holds")
@pytest.mark.parametrize(("option", "kind"), [("-d", "RLIMIT_DATA"), ("-v", "RLIMIT_AS")])
def test_what_the_process_holds_comes_off_a_ulimit(monkeypatch, option, kind):
    import resource

    held = psutil.Process().memory_info()
    limit = (held.data if option == "-d" else held.vms) + 200 * 2**20
    limits = {getattr(resource, kind): (limit, limit)}
    monkeypatch.setattr(resource, "getrlimit", lambda it: limits.get(it, (-1, -1)))
    monkeypatch.setattr(memory, "_held_at_first", {})
    budget = memory.Budget(settings_for("device=cpu"), data_bytes=0, remedies={})
    budget.count("the weights", 150 * 2**20)
    with pytest.raises(SetupError, match=f"what ulimit {option} leaves"):
        budget.count("the weights", 250 * 2**20)
