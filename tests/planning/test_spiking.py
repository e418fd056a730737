"""Layers that return a tuple, in a loop over time."""

import pytest
import torch
from nets import assert_same, batch, gradients
from torch import nn
from torch.nn import functional as F

import fa_runner


class Threshold(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


class Leaky(nn.Module):
    def forward(self, current, membrane):
        membrane = 0.9 * membrane + current
        spikes = Threshold.apply(membrane - 0.2)
        return spikes, membrane - 0.2 * spikes.detach()


class Spiking(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(6, 8), nn.Linear(8, 7), nn.Linear(7, 4)
        self.lif1, self.lif2, self.steps = Leaky(), Leaky(), steps

    def forward(self, x, at_tap=lambda name, spikes: spikes):
        first, second, total = 0, 0, 0
        for _ in range(self.steps):
            spikes, first = self.lif1(self.fc1(x), first)
            spikes, second = self.lif2(self.fc2(at_tap("lif1", spikes)), second)
            total = total + self.fc3(at_tap("lif2", spikes))
        return total


@pytest.mark.parametrize("steps", [1, 3])
def test_a_spiking_layer_is_tapped_at_its_spikes_in_every_step(steps):
    model, (x, y), seen = Spiking(steps).double(), batch(), []
    rule = fa_runner.attach(model, "DFA", example=x)
    assert list(rule.feedback) == ["lif1", "lif2"]
    found = gradients(model, rule, x, y)
    rule.remove()
    model.zero_grad()
    output = model(x, lambda name, spikes: seen.append((name, spikes)) or spikes.detach())
    error = (output.detach().softmax(1) - F.one_hot(y, 4)) / 5
    local = sum((spikes * (error @ rule.feedback[name])).sum() for name, spikes in seen)
    (F.cross_entropy(output, y) + local).backward()
    assert_same(found, {name: p.grad for name, p in model.named_parameters()})


def test_a_state_that_a_layer_keeps_between_calls_is_left_alone():
    class Keeping(Leaky):
        membrane = 0

        def forward(self, current):
            spikes, self.membrane = super().forward(current, self.membrane)
            return spikes

    model, (x, y) = nn.Sequential(nn.Linear(6, 8), Keeping(), nn.Linear(8, 4)).double(), batch()
    rule = fa_runner.attach(model, "DFA", example=x)
    assert model[1].membrane == 0
    gradients(model, rule, x, y)
    rule.remove()
    kept = model[1].membrane
    fa_runner.attach(model, "FA", example=x)
    assert model[1].membrane is kept


def test_each_step_of_a_recorded_output_sends_its_own_error():
    class Recording(Spiking):
        def forward(self, x):
            membrane, outputs = 0, []
            for _ in range(self.steps):
                spikes, membrane = self.lif1(self.fc1(x), membrane)
                outputs.append(self.fc2(spikes))
            return torch.stack(outputs)

    model, x, seen = Recording(3).double(), batch()[0], []
    rule = fa_runner.attach(model, "DFA", example=x, inner="FA")
    model(x).backward(error := torch.randn(3, 5, 7).double())
    rule.remove()
    model.lif1.register_forward_hook(lambda module, args, output: seen.append(output[0]))
    model(x)
    local = (torch.stack(seen) * (error @ rule.feedback["lif1"])).sum()
    assert_same(model.fc1.weight.grad, torch.autograd.grad(local, model.fc1.weight)[0])
