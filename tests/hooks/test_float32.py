"""A rule that takes small differences gets float32, or refuses the model."""

import copy

import pytest
import torch
from nets import ALL_MODES, assert_same, batch, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import SetupError


class Contrast(fa_runner.DirectRule):
    needs_float32 = True

    def source(self, error, batch):
        return error


MODES = ["PEPITA", "PC", "EP", "DTP", "SoftHebb", "NP", "MeZO", Contrast]
every_mode = pytest.mark.parametrize("mode", MODES)


def single():
    x, y = batch()
    return mlp().float(), x.float(), y


def after_a_step(model, rule, x, y):
    torch.manual_seed(1)
    rule.set_epoch(0)
    rule.backward(F.cross_entropy, x, y)
    return [(p.detach(), p.grad) for p in model.parameters()]


@every_mode
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_of_16_bits_are_refused(mode, dtype):
    model, x, _ = single()
    kind = getattr(torch, dtype)
    with pytest.raises(SetupError, match=f"needs float32.* {dtype} .* 0.weight"):
        fa_runner.attach(model.to(kind), mode, example=x.to(kind))
    assert fa_runner.attach(model.float(), mode, example=x).wiring


@every_mode
def test_one_frozen_layer_of_16_bits_is_refused(mode):
    model, x, _ = single()
    model[2].bfloat16().requires_grad_(False)
    with pytest.raises(SetupError, match=r"the type of 2\.weight"):
        fa_runner.attach(model, mode, example=x)


@every_mode
def test_a_model_that_is_converted_later_is_refused_before_anything_changes(mode):
    model, x, y = single()
    rule = fa_runner.attach(model, mode, example=x)
    before = copy.deepcopy(model.bfloat16().state_dict())
    with pytest.raises(SetupError, match="needs float32"):
        after_a_step(model, rule, x.bfloat16(), y)
    with pytest.raises(SetupError, match="needs float32"):
        fa_runner.alignment(rule, F.cross_entropy, x.bfloat16(), y)
    assert_same(model.state_dict(), before, 0)
    assert all(p.grad is None for p in model.parameters())
    with torch.no_grad():
        assert model(x.bfloat16()).dtype == torch.bfloat16


class Mixed(nn.Sequential):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return super().forward(x).float()


def test_an_autocast_inside_the_model_is_refused():
    model, x, _ = single()
    with pytest.raises(SetupError, match=r"bfloat16 .* computes '0' in that type"):
        fa_runner.attach(Mixed(*model), "MeZO", example=x)


@every_mode
@pytest.mark.parametrize("place", ["loop", "forward"])
def test_autocast_changes_no_bit(mode, place):
    model, x, y = single()
    twin = copy.deepcopy(model)
    expected = after_a_step(twin, fa_runner.attach(twin, mode, example=x), x, y)
    with torch.autocast("cpu", torch.bfloat16, enabled=place == "loop"):
        rule = fa_runner.attach(model, mode, example=x)
        if place == "forward":  # as Accelerate does
            model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        assert_same(after_a_step(model, rule, x, y), expected, 0)


def test_a_plain_loop_gets_float32_too():
    model, x, y = single()
    fa_runner.attach(model, "FA", example=x, layers={"0": Contrast})
    exact = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), exact)
    with pytest.raises(SetupError, match="Contrast needs float32"):
        F.cross_entropy(model.bfloat16()(x.bfloat16()), y)


def test_a_cpu_may_not_round_its_products():
    model, x, y = single()
    rule = fa_runner.attach(model, "NP", example=x)
    matmul = torch.backends.mkldnn.matmul
    seen = set()
    model[0].register_forward_hook(lambda *_: seen.add(matmul.fp32_precision))
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        rule.backward(F.cross_entropy, x, y)
        assert (seen, matmul.fp32_precision) == ({"ieee"}, "bf16")
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_every_rule_learns_with_weights_in_bfloat16_or_refuses_them(mode):
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)).bfloat16()
    x = torch.randn(32, 6).bfloat16()
    y = (x[:, 0] > 0).long()
    try:
        rule = fa_runner.attach(model, mode, example=x)
        optimizer = torch.optim.SGD(
            [*model.parameters(), *rule.parameters()], 0.5, weight_decay=1e-3
        )
        for _ in range(3):
            optimizer.zero_grad()
            rule.backward(F.cross_entropy, x, y, range(32))
            optimizer.step()
    except SetupError as error:
        assert f"{mode} needs float32" in str(error)
        return
    gradient = model[0].weight.grad
    assert gradient is None if mode == "shallow" else 0 < gradient.norm() < 100
