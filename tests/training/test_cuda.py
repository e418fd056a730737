"""What only a GPU can show. The CPU, whose gradients are checked against formulas, is the peer."""

import copy

import numpy as np
import pytest
import torch
from commands import read_checkpoint
from loops import loop_on, settings_for
from nets import ALL_MODES, MODES, assert_same, awake, batch, gradients, mlp

import fa_runner
from fa_runner.jobs.machine import choose_device, configure
from fa_runner.training.recorded.graph import record_gradients

pytestmark = pytest.mark.cuda
SMALL = ("model=cnn", "model.channels=[10]", "model.hidden=[10]")
SWEEP = ("-m", "seed=0,1", "optimizer=sgd", "lr=1e-3", "model.activation=tanh", "device=cuda")
DRAWING = ("noisyDFA", "brSF", "WM", "FDFA", "NP", "MeZO")


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in DRAWING])
def test_cuda_gives_the_gradients_of_the_cpu(mode):
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model)
    expected = gradients(model, fa_runner.attach(model, mode, example=x), x, y)
    rule = fa_runner.attach(twin, mode, example=x)
    actual = gradients(twin.cuda(), rule, x.cuda(), y.cuda())
    assert_same({name: gradient.cpu() for name, gradient in actual.items()}, expected, 1e-8)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_a_cuda_step_never_synchronises(mode):
    device = choose_device("auto")
    loop = loop_on(device, f"mode={mode}", *SMALL)
    batches = loop.batches.of_epoch(0)
    loop.tally.add(loop.step(next(batches)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.tally.add(loop.step(next(batches)))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "options",
    [
        "deterministic=true",
        "precision=tf32",
        "precision=bf16",
        "preconditioner=kfac",
        "stack=2",
    ],
)
def test_runs_on_cuda(fa_run, options):
    sweep = ("-m", "mode=BP,FA,DFA,DRTP", "seed=0,1", "epochs=10", "device=cuda")
    results = fa_run(*sweep, *options.split()).results
    torch.use_deterministic_algorithms(False)
    assert [result["device"] for result in results] == ["cuda:0"] * 8
    assert min(result["test_accuracy"] for result in results) > 85


@pytest.mark.parametrize("mode", ["BP", "DFA", "local"])
def test_a_run_costs_the_same_on_either_device(fa_run, mode):
    run = (f"mode={mode}", *SMALL, "dataset=npz", "dataset.path=colour.npz")
    np.savez("colour.npz", x=np.random.default_rng(0).random((60, 8, 8, 3)), y=np.arange(60) % 3)
    assert fa_run(*run, "device=cuda").result["cost"] == fa_run(*run).result["cost"]


def test_a_step_is_recorded_though_one_of_its_gradients_is_all_rounding(tmp_path):
    """That of a norm's bias before the next norm."""
    images = np.random.default_rng(0).random((200, 32, 32, 3))
    np.savez(path := tmp_path / "colour.npz", x=images, y=np.arange(200) % 10)
    chosen = ("experiment=best_cifar10", "mode=PC", "precision=bf16")
    chosen += ("dataset=npz", f"dataset.path={path}")
    configure(settings_for(*chosen), device := choose_device("cuda"))
    loop = loop_on(device, *chosen)
    graph = record_gradients(loop.step, loop.examples()[0])
    assert len(graph.trained) == len(list(loop.parts.model.parameters()))


def assert_same_weights(actual, expected, tolerance):
    assert (actual.status, expected.status) == (0, 0)
    for pair in zip(actual.results, expected.results, strict=True):
        assert_same(*(read_checkpoint(result)["model"] for result in pair), tolerance)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_a_sweep_is_stacked_by_default_and_ends_as_single_runs_do(fa_run, monkeypatch, mode):
    monkeypatch.setattr("fa_runner.jobs.stacks.LEAST_SAVED_STEPS", 0)
    monkeypatch.setattr("fa_runner.training.recorded.measures.LEAST_ANGLES", 0)
    sweep = (*SWEEP, f"mode={mode}", "model.hidden=[20,20]", "epochs=2")
    stacked = fa_run(*sweep)
    assert [result["stacked"] for result in stacked.results] == [2, 2]
    assert_same_weights(stacked, fa_run(*sweep, "stack=1"), 1e-4)


@pytest.mark.parametrize("stack", [1, 2])
def test_a_captured_step_trains_as_the_eager_one_does(fa_run, stack):
    sweep = ("-m", "mode=DRTP", "seed=0,1", "optimizer=sgd", "device=cuda")
    captured = fa_run(*sweep, "compile=true", "cuda_graphs=true", f"stack={stack}")
    assert "is compiled" not in captured.out
    assert_same_weights(captured, fa_run(*sweep), 1e-4)


@pytest.mark.parametrize(
    "choice",
    [
        "mode=noisyDFA model.dropout=0.2",
        "mode=PC",
        "mode=local model=cnn model.channels=[10]",
    ],
)
def test_noise_several_passes_and_convolutions_are_captured_too(fa_run, choice):
    sweep = (*SWEEP, "model.hidden=[20]", *choice.split())
    captured = fa_run(*sweep, "compile=true", "cuda_graphs=true")
    assert "is compiled" not in captured.out
    assert_same_weights(captured, fa_run(*sweep, "stack=1"), 1e-4)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_bf16_on_cuda_comes_close_to_float32(fa_run, mode):
    run = (f"mode={mode}", *SMALL, "optimizer=sgd", "lr=1e-3", "epochs=2", "device=cuda")
    low, full = (fa_run(*run, f"precision={name}").result for name in ("bf16", "fp32"))
    assert low["test_loss"] == pytest.approx(full["test_loss"], rel=0.05)


@pytest.mark.parametrize("mode", ["BP", "FA", "DFA", "DRTP", "uSF", "local", "NDFA"])
@pytest.mark.parametrize("model", ["cnn", "resnet20", "lstm", "gru", "vit"])
def test_cudnn_and_fused_attention_keep_the_rule(model, mode):
    chosen, found = (f"model={model}", f"mode={mode}", "batch_size=16"), []
    for device in map(choose_device, ("cpu", "cuda")):
        configure(settings_for(*chosen), device)
        loop = loop_on(device, *chosen)
        awake(loop.parts.rule)
        loop.step.gradients(next(loop.batches.of_epoch(0)))
        found.append({name: p.grad.cpu() for name, p in loop.parts.model.named_parameters()})
    whole = torch.cat([gradient.flatten() for gradient in found[0].values()]).norm()
    for name, expected in found[0].items():
        # A bias before a norm has no gradient but rounding.
        assert (found[1][name] - expected).norm() < 1e-2 * expected.norm() + 1e-6 * whole, name


@pytest.mark.parametrize("mode", ["FA", "DFA", "noisyDFA", "F3", "WM", "FDFA", "NDFA", "PEPITA"])
def test_a_run_that_stops_within_an_epoch_goes_on_to_the_same_weights(mode):
    chosen = (f"mode={mode}", "model.hidden=[16]", "model.dropout=0.1", "epochs=2")
    whole, first, second = (loop_on(choose_device("cuda"), *chosen) for _ in range(3))
    while not whole.finished:
        whole.advance()
    for _ in range(15):
        first.advance()
    second.load_state_dict(first.state_dict())
    while not second.finished:
        second.advance()
    assert_same(second.parts.model.state_dict(), whole.parts.model.state_dict(), 1e-6)
