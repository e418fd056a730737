"""What is decided about GPUs, with PyTorch's answers mocked."""

import os
from types import SimpleNamespace

import pytest
import torch
from loops import settings_for

from fa_runner import SetupError
from fa_runner.config.sweep import Planned
from fa_runner.jobs import machine
from fa_runner.jobs.launch import GpuSharing, _worker_number
from fa_runner.jobs.machine import choose_device, configure, why_unusable
from fa_runner.jobs.process import process_group
from fa_runner.streams import global_states, seed_global_streams, set_global_states
from fa_runner.training.setup.model import build_model
from fa_runner.training.step import Step


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)


def test_local_workers_see_the_gpus_and_take_them_in_turn(two_gpus, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    sharing = GpuSharing.here(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as submitit leaves it
    jobs = [Planned({"device": name}, [], []) for name in ("auto", "cuda", "cpu", "cuda:0")]
    seated, held = [], []
    for _ in range(3):
        seated.append([job.config["device"] for job in sharing.assign(jobs)])
        held.append(_worker_number(sharing.locks))
        _worker_number.cache_clear()  # as another process would be
    assert seated == [[f"cuda:{gpu}"] * 2 + ["cpu", "cuda:0"] for gpu in (0, 1, 0)]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5"


def test_each_rank_gets_a_gpu_of_its_own(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_device("cuda") == torch.device("cuda", 1)
    with pytest.raises(SetupError, match="every rank on one GPU"):
        choose_device("cuda:1")


@pytest.mark.parametrize(
    ("ranks", "nccl", "expected"),
    [(2, True, "cpu:gloo,cuda:nccl"), (2, False, "gloo"), (3, True, "gloo")],
)
def test_the_process_group_suits_the_build_and_ends_with_a_failure(
    two_gpus, monkeypatch, ranks, nccl, expected
):
    calls = []
    for name, value in {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "LOCAL_RANK": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.append)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: calls.append("ended"))
    with pytest.raises(KeyError), process_group():
        raise KeyError
    assert calls == [expected, "ended"]


def test_no_job_is_tried_after_a_device_side_assert(fa_run, monkeypatch):
    def asserting(*args):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", asserting)
        monkeypatch.setattr(machine, "why_unusable", lambda _: why_unusable(torch.device("cuda")))
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(Step, "__call__", asserting)
    outcome = fa_run("-m", "seed=0,1,2", "model.hidden=[4]")
    assert (outcome.status, [result["status"] for result in outcome.results]) == (1, ["failed"])
    assert "device-side assert triggered), so 2 of the jobs were not tried" in outcome.err


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_channels_last_is_for_the_cpu_and_for_tensor_cores(two_gpus, on_gpu, precision):
    """The cost of a run on a GPU is counted on the CPU, so the settings alone cannot tell."""
    settings = settings_for("model=cnn", "device=cuda", f"precision={precision}")
    model = build_model(settings, {"input_shape": (3, 8, 8), "outputs": 3}, on_gpu=on_gpu)
    assert model.conv2.weight.is_contiguous() == (on_gpu and precision == "fp32")


def test_the_gpus_generator_is_seeded_for_each_epoch_and_saved_within_one(monkeypatch):
    gpu, cuda = SimpleNamespace(seed=None, state=torch.ones(3)), torch.device("cuda", 0)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: setattr(gpu, "seed", seed))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: gpu.state)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: setattr(gpu, "state", state))
    seed_global_streams(0, "epoch", 3, 0)
    assert gpu.seed == torch.initial_seed()
    saved, gpu.state = global_states(cuda), None
    set_global_states(saved, torch.device("cpu"))
    assert gpu.state is None
    set_global_states(saved, cuda)
    assert torch.equal(gpu.state, torch.ones(3))


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("tf32", True)])
def test_pytorch_can_still_be_asked_for_its_precision(two_gpus, monkeypatch, precision, tf32):
    monkeypatch.setattr(machine, "_onednn_keeps_float32", lambda: True)
    for flag in ("benchmark", "allow_tf32"):
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    before, settings = torch.get_float32_matmul_precision(), settings_for(f"precision={precision}")
    configure(settings, torch.device("cpu"))
    assert torch.get_float32_matmul_precision() == "medium"
    configure(settings, torch.device("cuda", 0))
    assert torch.backends.cuda.matmul.allow_tf32 == tf32
    torch.set_float32_matmul_precision(before)
