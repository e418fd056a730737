"""What a user's whole-pass rule cannot do by accident."""

import copy

import pytest
import torch
from nets import assert_same, batch, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner


def rule_with(train, prepare=lambda self, network: None):
    def whole(self, network, x, y):
        extra = train(self, network, x)
        trace = network.run(x)
        network.backward(network.loss(trace) + (0 if extra is None else extra))
        return trace.output, network.loss(trace)

    return type("Mine", (fa_runner.PassRule,), {"train": whole, "prepare": prepare})


def steps(mode, count=1, model=None):
    model, (x, y) = model or mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x)
    for _ in range(count):
        rule.backward(F.cross_entropy, x, y)
    return rule


@pytest.mark.parametrize(
    "use",
    [
        lambda network, trace: network.loss(trace),
        lambda network, trace: trace.activities["3"].sum(),
        lambda network, trace: network.loss(trace).backward(),
    ],
)
def test_no_gradient_of_an_observed_pass_reaches_a_weight(use):
    with pytest.raises(RuntimeError, match=r"through network\.observe"):
        steps(rule_with(lambda self, network, x: use(network, network.observe(x))))


def test_an_observed_pass_may_still_be_differentiated_at_its_activities():
    def train(self, network, x):
        trace = network.observe(x)
        found.extend(torch.autograd.grad(network.loss(trace), trace.activities["3"]))

    found = []
    steps(rule_with(train))
    assert found[0].shape == (5, 7)


def test_noise_at_a_tap_is_new_in_every_call_and_leaves_the_dropout_masks():
    def train(self, network, x):
        def note(name, h):
            drawn.append(float(torch.randn(())))
            return h

        outputs.extend(network.observe(x, hook).output for hook in (note, note, None))
        outputs.append(network.run(x).output)

    drawn, outputs = [], []
    steps(rule_with(train), 3, mlp(nn.Dropout()))
    assert len(set(drawn)) == len(drawn) == 12
    assert all(torch.equal(output, outputs[0]) for output in outputs[:4])
    again, drawn = drawn, []
    torch.manual_seed(0)
    steps(rule_with(train), 3, mlp(nn.Dropout()))
    assert drawn == again


def test_a_rule_that_only_observes_gets_new_dropout_masks_in_each_step():
    class Mine(fa_runner.PassRule):
        def train(self, network, x, y):
            outputs.append((trace := network.observe(x)).output)
            return trace.output, network.loss(trace)

    outputs = []
    steps(Mine, 2, mlp(nn.Dropout()))
    assert not torch.equal(*outputs)


def reconstruct(self, network, x):
    h = network.run(x).activities["1"]
    return F.mse_loss(self.parts["decoder"](h), x)


def keep(self, network):
    self.parts = {"decoder": nn.Linear(8, 6).double()}


def test_a_module_that_nothing_would_train_is_refused():
    with pytest.raises(fa_runner.SetupError, match=r"self\.parts.*network\.own"):
        steps(rule_with(reconstruct, keep), 0)
    with pytest.raises(fa_runner.SetupError, match=r"self\.parts.*network\.own"):
        steps(rule_with(lambda self, network, x: keep(self, network)))


def test_a_module_may_be_fixed_or_have_an_optimizer_of_its_own():
    def fixed(self, network):
        keep(self, network)
        self.parts["decoder"].requires_grad_(False)

    def stepped(self, network):
        keep(self, network)
        self.optimizer = torch.optim.SGD(self.parts["decoder"].parameters(), 0.1)

    for prepare in (fixed, stepped):
        assert not list(steps(rule_with(reconstruct, prepare)).parameters())


def test_an_owned_module_is_seeded_moved_trained_and_saved():
    def own(self, network):
        self.parts = {"decoder": network.own("decoder", nn.Linear(8, 6))}

    first, second = (steps(rule_with(reconstruct, own)) for _ in range(2))
    weight, _ = first.parameters()
    assert (weight.dtype, bool(weight.grad.any())) == (torch.float64, True)
    assert_same(first.state_dict(), second.state_dict(), 0)
    saved = copy.deepcopy(first.state_dict())
    weight.data.zero_()
    first.load_state_dict(saved)
    assert_same(weight, next(second.parameters()), 0)
