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


def fire(excess):
    """The same spikes and slope as `Threshold`, written without a Function."""
    smooth = excess / (1 + excess.abs())
    return (excess > 0).double() + (smooth - smooth.detach())


class Recurrent(nn.Module):
    """It is handed its state, unless it `keeps` it. With `skips`, the first step has none."""

    def __init__(self, width, keeps, skips=False, spike=Threshold.apply):
        super().__init__()
        self.recurrent = nn.Linear(width, width)
        self.decay = nn.Parameter(torch.tensor(0.9))
        self.threshold = nn.Parameter(torch.tensor(0.2))
        self.keeps = keeps
        self.skips = skips
        self.spike = spike
        self.state = None

    def forward(self, current, state=None):
        state = self.state if self.keeps else state
        spikes, membrane = state or (torch.zeros_like(current), 0)
        if state or not self.skips:
            current = current + self.recurrent(spikes)
        membrane = self.decay * membrane + current - spikes.detach()
        self.state = self.spike(membrane - self.threshold), membrane
        return self.state


class Stack(nn.Module):
    """Two recurrent layers. `form` says what lies outside the loop over time."""

    def __init__(self, form, **options):
        super().__init__()
        self.form = form
        self.fc1 = nn.Linear(6, 8)
        self.lif1 = Recurrent(8, **options)
        self.fc2 = nn.Linear(8, 7)
        self.lif2 = Recurrent(7, **options)
        self.fc3 = nn.Linear(7, 4)
        if form == "spiking output":
            self.lif3 = Recurrent(4, **options)

    def forward(self, x, at_tap=lambda name, spikes: spikes):
        states = {}
        outputs = []
        for module in self.children():
            module.state = None

        def layer(name, current):
            spikes, membrane = getattr(self, name)(current, states.get(name))
            if name != "lif3" and (name, self.form) != ("lif2", "rate"):
                spikes = at_tap(name, spikes)
            states[name] = spikes, membrane
            return spikes

        currents = self.fc1(x).unbind(1) if self.form == "currents" else map(self.fc1, x.unbind(1))
        for current in currents:
            h = layer("lif2", self.fc2(layer("lif1", current)))
            h = h if self.form == "rate" else self.fc3(h)
            outputs.append(layer("lif3", h) if self.form == "spiking output" else h)
        return self.fc3(at_tap("fc3:input", sum(outputs))) if self.form == "rate" else sum(outputs)


def by_formula(run, model, feedback, y):
    """DFA, where `run` calls the model and passes each tapped tensor through its argument."""
    seen = []
    model.zero_grad()
    output = run(lambda name, spikes: seen.append((name, spikes)) or spikes.detach())
    error = (output.detach().softmax(1) - F.one_hot(y, 4)) / len(y)
    local = sum((h.flatten(1) * (error @ feedback[name])).sum() for name, h in seen)
    (F.cross_entropy(output, y) + local).backward()
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("form", ["steps", "currents", "rate", "spiking output"])
@pytest.mark.parametrize(
    "options",
    [{"keeps": False}, {"keeps": True}, {"keeps": True, "skips": True, "spike": fire}],
)
def test_recurrent_layers_are_tapped_at_their_spikes_alone(form, options):
    model = Stack(form, **options).double()
    x, y = batch(3, 6)
    rule = fa_runner.attach(model, "DFA", example=x, inner="BP")
    assert list(rule.feedback) == ["lif1", "fc3:input" if form == "rate" else "lif2"]
    found = gradients(model, rule, x, y)
    rule.remove()
    assert found["lif1.recurrent.weight"].any()
    assert_same(found, by_formula(lambda at_tap: model(x, at_tap), model, rule.feedback, y))


def test_a_model_that_is_called_once_for_each_step():
    class OneStep(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(6, 8)
            self.lif = Recurrent(8, keeps=True)
            self.out = nn.Linear(8, 4)

        def forward(self, x, at_tap=lambda name, spikes: spikes):
            return self.out(at_tap("lif", self.lif(self.fc(x))[0]))

    model = OneStep().double()
    x, y = batch(3, 6)
    rule = fa_runner.attach(model, "DFA", example=x[:, 0])
    assert list(rule.feedback) == ["lif"]
    model.lif.state = None
    F.cross_entropy(sum(map(model, x.unbind(1))), y).backward()
    found = {name: p.grad for name, p in model.named_parameters()}
    rule.remove()
    model.lif.state = None
    model.lif.recurrent.register_forward_pre_hook(lambda module, args: args[0].detach())

    def run(at_tap):
        return sum(model(row, at_tap) for row in x.unbind(1))

    assert_same(found, by_formula(run, model, rule.feedback, y))


def test_each_unit_of_a_spiking_map_has_its_own_feedback():
    class Maps(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 3, 3, padding=1)
            self.lif = Leaky()
            self.out = nn.Linear(12, 4)

        def forward(self, x, at_tap=lambda name, spikes: spikes):
            current = self.conv(x)
            membrane = total = 0
            for _ in range(3):
                spikes, membrane = self.lif(current, membrane)
                total = total + self.out(F.avg_pool2d(at_tap("lif", spikes), 2).flatten(1))
            return total

    model = Maps().double()
    x, y = batch(2, 4, 4)
    rule = fa_runner.attach(model, "DFA", example=x)
    assert {name: b.shape for name, b in rule.feedback.items()} == {"lif": (4, 48)}
    found = gradients(model, rule, x, y)
    rule.remove()
    assert_same(found, by_formula(lambda at_tap: model(x, at_tap), model, rule.feedback, y))


def test_a_spiking_lstm_and_the_layer_before_it_have_one_tap_each():
    class Cell(nn.LSTMCell):
        def forward(self, x, state):
            state = super().forward(x, state)
            return Threshold.apply(state[0]), state

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(6, 8)
            self.cell = Cell(8, 7)
            self.out = nn.Linear(7, 4)

        def forward(self, x):
            state = None
            total = 0
            for row in self.fc(x).unbind(1):
                spikes, state = self.cell(row, state)
                total = total + self.out(spikes)
            return total

    rule = fa_runner.attach(Net().double(), "DFA", example=batch(3, 6)[0], inner="FA")
    assert [tap.name for tap in rule.plan.taps] == ["fc", "cell"]
