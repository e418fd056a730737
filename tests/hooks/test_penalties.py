"""A penalty reaches the layer below its tensor, wherever the tensor was taken."""

import copy

import pytest
import torch
from nets import assert_same, awake, batch, convnet, gradients, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner


class Block(nn.Module):
    """A residual block that may keep a penalty on its input, or the input itself."""

    def __init__(self, keeps):
        super().__init__()
        self.first, self.second, self.keeps = nn.Linear(8, 8), nn.Linear(8, 8), keeps

    def forward(self, x):
        before = x.sin()
        if self.keeps:
            self.kept = {"input": x, "function": before}[self.keeps]
        return x + self.second(self.first(before).tanh())


def residual(keeps=None):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), Block(keeps), nn.Linear(8, 4)).double()


class Flat(nn.Module):
    """The same with no module for the block."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        h = self.a(x).tanh()
        self.kept = h.sin()
        return self.out((h + self.b(self.kept)).tanh())


def taken_at(model, place):
    """A function that gives the tensor of the latest pass."""
    module, _, how = place.partition(":")
    module, seen = model.get_submodule(module), []
    if how == "kept":
        return lambda: module.kept
    if how == "before":
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    else:
        module.register_forward_hook(lambda _, args, output: seen.append(args[0]))
    return lambda: seen[-1]


def added_and_true(model, mode, place, layer, shape=(6,), call=lambda model: model):
    x, y = batch(*shape)
    plain = copy.deepcopy(model)
    tensor = taken_at(plain, place)
    true = gradients(plain, None, x, y, lambda *_: tensor().square().mean())[f"{layer}.weight"]
    rule = awake(fa_runner.attach(model, mode, example=x, inner="FA"))
    without, network = gradients(model, rule, x, y)[f"{layer}.weight"], call(model)
    tensor = taken_at(model, place)
    model.zero_grad()

    def loss_fn(output, y):
        return F.cross_entropy(output, y) + tensor().square().mean()

    rule.backward(loss_fn, x, y, through=network)
    return model.get_submodule(layer).weight.grad - without, true


PLACES = [
    (mlp, "4:input", "2", (6,)),
    (mlp, "2:before", "0", (6,)),
    (convnet, "7:input", "3", (2, 8, 8)),
    (convnet, "2:before", "0", (2, 8, 8)),
    (residual, "2:input", "0", (6,)),
    (residual, "2.first:input", "0", (6,)),
    (lambda: residual("input"), "2:kept", "0", (6,)),
    (lambda: residual("function"), "2:kept", "0", (6,)),
    (lambda: Flat().double(), ":kept", "a", (6,)),
]


@pytest.mark.parametrize("mode", ["FA", "DFA", "DRTP", "FDFA"])
@pytest.mark.parametrize(("build", "place", "layer", "shape"), PLACES)
def test_a_penalty_adds_its_true_gradient_to_the_layer_below(mode, build, place, layer, shape):
    found, true = added_and_true(build(), mode, place, layer, shape)
    assert_same(found, true, 1e-3 if mode == "FDFA" else 1e-10)  # whose B has made a step


@pytest.mark.parametrize(("build", "place", "layer", "shape"), [PLACES[i] for i in (0, 4, 5, 6, 8)])
def test_so_it_does_under_compile(build, place, layer, shape):
    torch.compiler.reset()

    def compiled(model):
        return torch.compile(model, backend="aot_eager")

    assert_same(*added_and_true(build(), "DFA", place, layer, shape, compiled))


def test_a_residual_model_that_nobody_looks_into_is_one_graph():
    torch.compiler.reset()
    model, (x, y) = residual(), batch()
    twin = copy.deepcopy(model)
    rules = [fa_runner.attach(net, "DFA", example=x, inner="FA") for net in (model, twin)]
    twin.compile(backend="aot_eager", fullgraph=True)
    assert_same(gradients(twin, rules[1], x, y), gradients(model, rules[0], x, y))


def test_a_compiled_block_that_keeps_its_input_is_refused():
    torch.compiler.reset()
    model, (x, _) = residual("input"), batch()
    fa_runner.attach(model, "DFA", example=x, inner="FA")
    model[2].compile(backend="aot_eager")
    with pytest.raises(RuntimeError, match="Compile the whole model"):
        model(x)


def test_under_pepita_it_is_that_of_the_second_pass():
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "PEPITA", example=x)
    rule.feedback["input"].zero_()  # so that both passes are the same, and PEPITA adds nothing
    tensor = taken_at(model, "4:input")
    found = gradients(model, rule, x, y, lambda *pair: F.cross_entropy(*pair) + tensor().sum())
    with torch.no_grad():
        assert_same(found["2.bias"], (1 - model[:4](x) ** 2).sum(0))
    assert not found["0.bias"].any()
