"""Where a rule cuts the graph, a gradient is either given or refused by name."""

import copy

import pytest
import torch
from nets import assert_same, awake, batch, convnet, gradients, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import models


class Forking(nn.Module):
    """A skip connection starts at its activation, and it keeps a penalty on that itself."""

    def __init__(self):
        super().__init__()
        self.a, self.act, self.b, self.c = (
            nn.Linear(6, 8),
            nn.Tanh(),
            nn.Linear(8, 8),
            nn.Linear(8, 4),
        )

    def forward(self, x):
        h = self.act(self.a(x))
        self.penalty = h.square().mean()
        return self.c(h + self.b(h).tanh())


def resnet():
    return models.resnet((2, 8, 8), 4, depth=8, width=2).double()


@pytest.mark.parametrize("mode", ["DFA", "DRTP", "local"])
@pytest.mark.parametrize(
    ("build", "shape", "module", "block"),
    [
        (mlp, (6,), "3", "2."),
        (convnet, (2, 8, 8), "1", "0."),
        (convnet, (2, 8, 8), "5", "3."),
        (resnet, (2, 8, 8), "block1", "block1."),
        (lambda: Forking().double(), (6,), None, "a."),
    ],
)
def test_a_penalty_on_an_activation_trains_its_own_block(mode, build, shape, module, block):
    model, (x, y) = build(), batch(*shape)
    rule = awake(fa_runner.attach(model, mode, example=x, inner="BP"))
    if module:
        model.get_submodule(module).register_forward_hook(
            lambda _, args, h: setattr(model, "penalty", h.square().mean())
        )
    plain = gradients(model, rule, x, y)
    with rule.paused():
        true = gradients(model, None, x, y, lambda output, y: model.penalty)
    both = gradients(model, rule, x, y, lambda out, y: F.cross_entropy(out, y) + model.penalty)
    assert_same(both, {k: g + (true[k] if k.startswith(block) else 0) for k, g in plain.items()})


def test_a_fork_at_a_tap_lets_no_gradient_through_from_above():
    model, (x, y) = Forking().double(), batch()
    rule = fa_runner.attach(model, "DFA", example=x)
    found = gradients(model, rule, x, y)
    with torch.no_grad():
        error = (model(x).softmax(1) - F.one_hot(y, 4)) / 5
        delta = error @ rule.feedback["act"] * (1 - model.a(x).tanh() ** 2)
    assert_same(found["a.weight"], delta.T @ x)


def test_a_penalty_after_an_update_in_the_forward_pass_is_refused():
    model, (x, y) = Forking().double(), batch()
    twin = copy.deepcopy(model)
    rule = fa_runner.attach(model, "DRTP", example=x, update_in_forward=True)
    expected = gradients(twin, fa_runner.attach(twin, "DRTP", example=x), x, y)
    assert_same(gradients(model, rule, x, y), expected)
    with pytest.raises(RuntimeError, match="Turn that option off"):
        gradients(model, rule, x, y, lambda out, y: F.cross_entropy(out, y) + model.penalty)


@pytest.mark.parametrize("mode", ["DFA", "DRTP", "NDFA", "PEPITA", "shallow"])
def test_the_inputs_gradient_is_refused_with_ways_out_that_work(mode):
    front, model, (x, y) = nn.Linear(6, 6).double(), mlp(), batch()
    (true,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
    rule = fa_runner.attach(model, mode, example=x)
    for inputs in (x, front(x.detach())):
        with pytest.raises(RuntimeError, match="no signal to the model's input"):
            gradients(model, rule, inputs, y)
    assert fa_runner.alignment(rule, F.cross_entropy, x, y)  # which asks for no such gradient
    with rule.paused():
        assert_same(torch.autograd.grad(F.cross_entropy(model(x), y), x)[0], true)
    rule.remove()
    whole = nn.Sequential(front, model)
    found = gradients(whole, fa_runner.attach(whole, mode, example=x), x.detach(), y)
    assert ("0.weight" in found) == (mode != "shallow")


def test_a_layerwise_rule_carries_its_signal_to_the_input():
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "FA", example=x)
    found = gradients(model, rule, x.requires_grad_(), y)
    assert_same(x.grad.sum(0), found["0.bias"] @ rule.feedback["0"])


@pytest.mark.parametrize("mode", ["FA", "DFA", "local"])
def test_a_gradient_penalty_is_refused_unless_the_rule_is_paused(mode):
    model, (x, y) = mlp(), batch()

    def penalised():
        model.zero_grad()
        loss = F.cross_entropy(model(x), y)
        (slope,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
        slope.square().sum().backward()
        return model[2].weight.grad

    expected, rule = penalised(), fa_runner.attach(model, mode, example=x)
    with rule.paused():
        assert_same(penalised(), expected)
    rule.set_targets(y)
    with pytest.raises(RuntimeError, match=rf"(?s){mode}'s signal is no derivative.*paused"):
        penalised()
