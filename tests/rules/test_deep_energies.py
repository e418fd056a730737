"""PCALM and ePC, against their energies written out whole, and in their limits."""

import copy

import pytest
import torch
from nets import assert_same, batch, convnet, gradients, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import models

# Each net with its input's shape, and the slices that are its blocks.
NETS = {
    "dense": (mlp, (6,), [slice(0, 2), slice(2, 4), slice(4, None)]),
    "conv": (convnet, (2, 8, 8), [slice(0, 2), slice(2, 5), slice(5, None)]),
}
both_nets = pytest.mark.parametrize("net", NETS)


def under(mode, model, x, y, **options):
    model = copy.deepcopy(model)
    return gradients(model, fa_runner.attach(model, mode, example=x, **options), x, y)


def setting(net):
    build, shape, slices = NETS[net]
    model = build()
    return model, [model[part] for part in slices], *batch(*shape)


def residuals(blocks, x, states):
    return [s - f(below) for f, below, s in zip(blocks, [x, *states], states, strict=False)]


def slopes(energy, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(energy(leaves), leaves)


def by_name(model, value):
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(value, weights), strict=True))


@both_nets
@pytest.mark.parametrize(("steps", "dual_rate"), [(2, 1.0), (7, 0.6)])
def test_pcalm_follows_the_formula(net, steps, dual_rate):
    model, blocks, x, y = setting(net)
    states = [blocks[0](x).detach()]
    states.append(blocks[1](states[0]).detach())
    multipliers = [0, 0]

    def energy(states):
        pairs = zip(residuals(blocks, x, states), multipliers, strict=True)
        squares = sum((r + m).square().sum() for r, m in pairs)
        return squares / (2 * len(y)) + F.cross_entropy(blocks[-1](states[-1]), y)

    for step in range(steps):
        pairs = zip(states, slopes(energy, states), strict=True)
        states = [s - 0.2 * len(y) * slope for s, slope in pairs]
        if step < steps - 1:
            pairs = zip(residuals(blocks, x, states), multipliers, strict=True)
            multipliers = [m + dual_rate * r.detach() for r, m in pairs]
    actual = under("PCALM", model, x, y, steps=steps, rate=0.2, dual_rate=dual_rate)
    assert_same(actual, by_name(model, energy(states)))


@both_nets
@pytest.mark.parametrize(("steps", "rate"), [(1, 0.3), (3, 0.1), (6, 0.3)])
def test_epc_follows_the_formula(net, steps, rate):
    model, blocks, x, y = setting(net)
    errors = [torch.zeros_like(blocks[0](x)), torch.zeros_like(blocks[1](blocks[0](x)))]

    def energy(errors):
        top = blocks[1](blocks[0](x) + errors[0]) + errors[1]
        squares = sum(e.square().sum() for e in errors)
        return squares / (2 * len(y)) + F.cross_entropy(blocks[2](top), y)

    for _ in range(steps):
        pairs = zip(errors, slopes(energy, errors), strict=True)
        errors = [e - rate * len(y) * slope for e, slope in pairs]
    state, value = x, 0
    for block, e in zip(blocks, errors, strict=False):
        value = value - (block(state) * e).sum() / (len(y) * min(1, rate * steps))
        state = (block(state) + e).detach()
    value = value + F.cross_entropy(blocks[2](state), y)
    assert_same(under("ePC", model, x, y, steps=steps, rate=rate), by_name(model, value))


@both_nets
def test_pcalm_without_multipliers_is_pc(net):
    model, _, x, y = setting(net)
    options = {"steps": 9, "rate": 0.2}
    actual = under("PCALM", model, x, y, dual_rate=0, **options)
    assert_same(actual, under("PC", model, x, y, **options), 0)


def test_with_many_steps_pcalm_is_backprop_and_epc_is_pc_at_rest():
    model, _, x, y = setting("dense")
    backprop = gradients(model, None, x, y)
    at_rest = under("PC", model, x, y, steps=150, rate=0.3)
    assert not torch.allclose(at_rest["0.weight"], backprop["0.weight"], atol=1e-3)
    assert_same(under("PCALM", model, x, y, steps=200), backprop, 1e-6)
    assert_same(under("ePC", model, x, y, steps=80, rate=0.3), at_rest, 1e-6)


@both_nets
def test_one_small_step_of_epc_is_backprop(net):
    model, _, x, y = setting(net)
    assert_same(under("ePC", model, x, y, steps=1, rate=1e-9), gradients(model, None, x, y), 1e-8)


def test_at_depth_pcs_signal_dies_and_pcalms_arrives():
    model, (x, y) = models.resmlp((6,), 4, depth=16).double(), batch(size=16)
    found = {}
    for mode in ("PC", "PCALM"):
        rule = fa_runner.attach(model, mode, example=x)
        angles = fa_runner.alignment(rule, F.cross_entropy, x, y, projection=True)
        found[mode] = angles["fc1"]["projection"]
        rule.remove()
    assert abs(found["PC"]) < 1e-4
    assert found["PCALM"] > 0.2


def test_epc_lowers_its_rate_only_where_the_published_one_overshoots():
    model, (x, y) = mlp(nn.LayerNorm(7)), batch(size=16)
    assert_same(under("ePC", model, x, y), under("ePC", model, x, y, rate=0.001))
    for parameter in model[2].parameters():
        parameter.data *= 0.01
    angles = {}
    for rate in (0.001, "auto"):
        rule = fa_runner.attach(model, "ePC", example=x, taps=["3"], rate=rate)
        angles[rate] = fa_runner.alignment(rule, F.cross_entropy, x, y)["2"]["gradient"]
        rule.remove()
    assert angles["auto"] < 5 < angles[0.001]


def test_epc_takes_bf16_weights_with_an_ignored_row():
    model, (x, y) = mlp(), batch()
    y[0] = -100
    exact = under("ePC", model, x, y)["0.weight"].flatten()
    rounded = under("ePC", model.bfloat16(), x.bfloat16(), y)["0.weight"].flatten()
    assert F.cosine_similarity(exact, rounded.double(), 0) > 0.99
