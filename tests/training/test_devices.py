"""Placement and speed-ups, as far as they can be shown without a GPU."""

import contextlib
import copy
from unittest.mock import Mock

import pytest
import torch
from loops import loop_on, settings_for
from nets import ALL_MODES, WITHOUT_KFAC, assert_same, batch, convnet, gradients, usable
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fa_runner
from fa_runner.jobs.machine import choose_device, configure, speed_up_cpu
from fa_runner.layers.calls import full_precision
from fa_runner.rules import Site
from fa_runner.rules.tap_rule import Pooled

META = torch.device("meta")
SMALL = ("model=cnn", "model.channels=[10]", "model.hidden=[10]")


class OneDevice(TorchDispatchMode):
    """Refuses what CUDA refuses and plain meta lets pass: a CPU tensor among the device's."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [t for t in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        devices = {tensor.device.type for tensor in tensors if tensor.ndim}
        assert len(devices) <= 1 or "copy_" in str(operation), operation
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("mode", "preconditioner"),
    [(m, kind) for m in ALL_MODES for kind in ["none", "kfac"][: 1 + (m not in WITHOUT_KFAC)]],
)
def test_a_step_keeps_to_its_device_and_never_waits_for_it(mode, preconditioner, monkeypatch):
    """A meta tensor has no values, so any `.item()`, `bool()` or copy to the host would raise."""
    # Inverting does wait, once in `inverse_every` steps.
    monkeypatch.setattr(
        "fa_runner.kfac.blocks.Factor.invert", lambda f, _: setattr(f, "inverse", f.mean)
    )
    monkeypatch.setattr("fa_runner.kfac.blocks.Moment._require_finite", lambda _: None)
    values = usable(mode, noise_std=0.1, error_bits=4, feedback_bits=1, sparsity=0.5)
    limits = [f"mode.{name}={value}" for name, value in values.items()]
    chosen = (
        f"mode={mode}",
        f"preconditioner={preconditioner}",
        "dataset.crop=1",
        "batch_size=700",
    )
    loop = loop_on(META, *chosen, *SMALL, *limits)
    with OneDevice():
        for minibatch in loop.batches.of_epoch(0):
            loop.tally.add(loop.step(minibatch))
    assert all(matrix.is_meta for matrix in loop.parts.rule.feedback.values())
    assert mode == "SoftHebb" or loop.parts.model.fc3.weight.grad.is_meta


def test_those_checks_can_fail():
    with pytest.raises(AssertionError), OneDevice():
        torch.ones(2, 2, device=META) @ torch.ones(2, 2)
    with pytest.raises(RuntimeError):
        torch.ones((), device=META).item()


@pytest.mark.parametrize("mode", ["FA", "DFA", "DRTP"])
def test_fake_tensors_find_no_stray_device(mode):
    model, (x, y) = convnet().to(META), (tensor.to(META) for tensor in batch(2, 8, 8))
    rule = fa_runner.attach(model, mode, example=x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        rule.set_targets(y)
        found = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
    assert {gradient.device for gradient in found} == {META}


@pytest.mark.parametrize("mode", ["BP", "FA", "DFA", "sDFA", "DRTP", "shallow"])
def test_compiling_gives_one_graph_and_the_same_gradients(mode):
    if mode not in ("BP", "shallow") and torch.__version__ < "2.10":
        pytest.skip("torch 2.9's compiler mixes up the arguments of a conv net's backward")
    torch.compiler.reset()
    model = convnet()
    twin, example = copy.deepcopy(model), batch(2, 8, 8)[0]
    rule, twin_rule = (fa_runner.attach(net, mode, example=example) for net in (model, twin))
    twin.compile(fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=False):
        for step in range(4):
            torch._dynamo.config.error_on_recompile = step > 1
            x, y = batch(2, 8, 8)
            assert_same(gradients(twin, twin_rule, x, y), gradients(model, rule, x, y))


@pytest.mark.parametrize(
    ("options", "remark"),
    [("stack=1", ""), ("preconditioner=kfac", "Only the model is compiled, because K-FAC")],
)
def test_inductor_trains_as_eager_does(fa_run, options, remark):
    shared = ("mode=DRTP", "model.hidden=[8]", "model.dropout=0.2", "batch_size=647", "epochs=2")
    shared += (options,)
    compiled, eager = (fa_run(*shared, f"compile={on}") for on in (True, False))
    assert_same(compiled.weights, eager.weights, 1e-5)
    assert ("is compiled" in compiled.out, remark in compiled.out) == (bool(remark), True)


def test_fusing_and_channels_last_change_only_the_rounding(fa_run, monkeypatch):
    shared = (*SMALL, "model.channels=[4,4]", "optimizer=sgd", "mode=DKP", "deterministic=true")
    fast = fa_run(*shared).weights
    monkeypatch.setattr("fa_runner.training.setup.model._corrupts_memory", lambda convolution: True)
    plain = fa_run(*shared, "+optimizer.fused=false").weights
    torch.use_deterministic_algorithms(False)
    assert fast["conv2.weight"].stride() != plain["conv2.weight"].stride()
    assert_same(fast, plain, 1e-4)


def test_preparing_several_batches_at_once_changes_nothing(fa_run, monkeypatch):
    together = fa_run(*SMALL, "dataset.crop=1").weights
    monkeypatch.setattr("fa_runner.data.batches._PREPARED_NUMBERS", 0)
    assert_same(together, fa_run(*SMALL, "dataset.crop=1").weights, 0)


def test_the_cpu_settings_keep_float32_precision():
    speed_up_cpu()
    left, right = torch.randn(300, 1000), torch.randn(1000, 700)
    exact = left.double() @ right.double()
    assert (left @ right - exact).norm() < 2e-6 * exact.norm()


@pytest.mark.parametrize("shape", [(2, 7), (2, 7, 5), (2, 5, 6, 3)])
def test_heads_pool_without_the_kernel_that_a_gpu_cannot_repeat(shape, monkeypatch):
    pooled, rows = Pooled(Site("tap", shape, 4), most=12), batch(*shape)[0]
    expected = pooled(rows)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr("fa_runner.rules.tap_rule._POOLS", None)
    assert_same(pooled(rows), expected)


@pytest.mark.parametrize("shape", [(2, 12), (2, 8, 4), (3, 6, 6), (1, 4, 6, 2)])
def test_the_mean_of_even_tiles_is_adaptive_pooling(shape):
    pooled = Pooled(Site("tap", shape, 4), most=12)
    rows = torch.randn(5, *shape, dtype=torch.float64)
    assert not any(size % side for size, side in zip(shape[1:], pooled.sides, strict=True))
    pool = getattr(torch.nn.functional, f"adaptive_avg_pool{len(shape) - 1}d")
    assert_same(pooled(rows), pool(rows, pooled.sides).flatten(1))


def test_only_tf32_turns_tf32_on_and_never_in_a_pass_that_needs_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    kinds = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before, on_gpu = torch.get_float32_matmul_precision(), Mock(is_cuda=True, is_meta=True)
    try:
        for precision in ("bf16", "fp32", "tf32"):
            configure(settings_for(f"precision={precision}"), torch.device("cuda", 0))
            with full_precision(on_gpu):
                assert not any(kind.fp32_precision == "tf32" for kind in kinds)
            assert {kind.fp32_precision == "tf32" for kind in kinds} == {precision == "tf32"}
    finally:
        torch.set_float32_matmul_precision(before)


def test_bf16_comes_close_to_float32(fa_run):
    low, full = (
        fa_run(*SMALL, f"precision={name}").result["test_loss"] for name in ("bf16", "fp32")
    )
    assert low != full
    assert low == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("choice", ["mode=F3", "mode=NDFA preconditioner=kfac", "mode=FDFA"])
def test_a_checkpoint_loads_onto_another_device(choice, device):
    here, there = (
        loop_on(d, *choice.split(), *SMALL, "alignment.every=0")
        for d in (torch.device("cpu"), choose_device(device))
    )
    here.advance()
    there.load_state_dict(here.state_dict())
    parts = there.parts
    if parts.kfac:
        parts.kfac._steps = 11  # an inversion would wait for values
    # The meta device has no fused optimizer, and the other reads its count of steps.
    with OneDevice() if device == "meta" else contextlib.nullcontext():
        there.step.gradients(there.prepare()) if device == "meta" else there.advance()
    moments = [tensor for state in parts.optimizer.state.values() for tensor in state.values()]
    assert {tensor.device.type for tensor in moments} == {device}
