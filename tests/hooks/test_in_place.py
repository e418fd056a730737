"""Stepping in place, passes with replaced weights, and passes without dropout."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import assert_same, gradients
from torch import nn

import fa_runner
from fa_runner.training.step import Step


def wide():
    """Its middle matrix is large enough to be stepped on its own."""
    layers = nn.Linear(4, 1100), nn.Tanh(), nn.Linear(1100, 1100), nn.Tanh(), nn.Linear(1100, 3)
    return nn.Sequential(*layers), torch.randn(5, 4), torch.arange(5) % 3


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("MeZO", torch.optim.SGD), ("MeZO", torch.optim.AdamW), ("DFA", torch.optim.SGD)],
)
def test_it_gives_the_weights_of_an_ordinary_step(mode, kind):
    model, x, y = wide()
    twin = copy.deepcopy(model)
    rule, twins_rule = (fa_runner.attach(it, mode, example=x) for it in (model, twin))
    optimizer, twins = (kind(it.parameters(), lr=1e-3, weight_decay=0.1) for it in (model, twin))
    for _ in range(2):
        rule.backward(F.cross_entropy, x, y, optimizer=optimizer)
        twins.zero_grad()
        twins_rule.backward(F.cross_entropy, x, y)
        twins.step()
    assert_same(model.state_dict(), twin.state_dict(), 0)
    assert all(weight.grad is None for weight in model.parameters())


def test_fa_run_never_holds_all_of_mezos_gradients(fa_run, monkeypatch):
    held = []
    build = Step.__init__

    def watched(step, settings, parts):
        def note(*_):
            held.append([n for n, w in parts.model.named_parameters() if w.grad is not None])

        build(step, settings, parts)
        parts.optimizer.register_step_pre_hook(note)

    monkeypatch.setattr(Step, "__init__", watched)
    fa_run("mode=MeZO", "model.hidden=[1100,1100,1100]", "subset=64", "lr=1e-5")
    assert held[-3:-1] == [["fc1.weight", "fc1.bias", "fc2.weight"], ["fc2.bias", "fc3.weight"]]


class Careless(fa_runner.PassRule):
    tapped = False
    steps_in_place = True
    again = "gradient"

    def train(self, network, x, y):
        trace = network.observe(x)
        weight = network.parameters()[0]
        network.add_gradient(weight, torch.ones_like(weight))
        if self.again == "pass":
            network.observe(x)
        network.add_gradient(weight, torch.ones_like(weight))
        return trace.output, network.loss(trace)


@pytest.mark.parametrize(("again", "message"), [("gradient", "one call"), ("pass", "its passes")])
def test_a_users_rule_that_breaks_the_order_is_stopped(monkeypatch, again, message):
    model, x, y = wide()
    monkeypatch.setattr(Careless, "again", again)
    rule = fa_runner.attach(model, Careless, example=x)
    with pytest.raises(RuntimeError, match=message):
        rule.backward(F.cross_entropy, x, y, optimizer=torch.optim.SGD(model.parameters()))


def test_gradients_from_before_are_refused():
    model, x, y = wide()
    rule = fa_runner.attach(model, "MeZO", example=x)
    rule.backward(F.cross_entropy, x, y)
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        rule.backward(F.cross_entropy, x, y, optimizer=torch.optim.SGD(model.parameters()))


class Unusual(nn.Module):
    """Its weights are used out of order, in a list, twice, as a property and by TorchScript."""

    def __init__(self):
        super().__init__()
        self.output = nn.Linear(4, 3)
        self.unused = nn.Linear(2, 2)
        self.scripted = torch.jit.script(nn.LayerNorm(4))
        self.recurrent = nn.GRU(4, 4, batch_first=True)
        self.twice = nn.Linear(4, 4)

    def forward(self, x):
        h = self.recurrent(self.twice(x))[0][:, -1]
        return self.output(self.scripted(h @ self.twice.weight.T))


class Doubling(fa_runner.PassRule):
    tapped = False

    @torch.no_grad()
    def train(self, network, x, y):
        with network.replacing(lambda weight: 2 * weight + 0.1):
            trace = network.run(x)
            return trace.output, network.loss(trace)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("small", [0, 2**22])
def test_every_use_of_a_weight_gets_its_replacement(monkeypatch, small):
    monkeypatch.setattr("fa_runner.hooks.families.replaced_weights.MOST_WAITING_BYTES", small)
    model, x, y = Unusual(), torch.randn(5, 6, 4), torch.arange(5) % 3
    before = copy.deepcopy(model.state_dict())
    twin = Unusual()
    twin.load_state_dict({name: 2 * weight + 0.1 for name, weight in before.items()})
    rule = fa_runner.attach(model, Doubling, example=x)
    output, loss = rule.backward(lambda z, y: z.sum() + model.output.weight.sum(), x, y)
    assert_same(output, twin(x), 1e-6)
    assert_same(loss, twin(x).sum() + twin.output.weight.sum(), 1e-6)
    assert_same(model.state_dict(), before, 0)


class Dropping(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.recurrent = nn.LSTM(4, 4, 2, dropout=rate, batch_first=True)
        self.norm = nn.BatchNorm1d(4)
        self.output = nn.Sequential(nn.Dropout(rate), nn.Linear(4, 3))

    def forward(self, x):
        h = self.norm(self.recurrent(x)[0][:, -1])
        return self.output(F.dropout(h, self.rate, self.training))


def test_without_dropout_mezo_trains_the_model_that_has_none():
    model, twin, x, y = Dropping(0.5), Dropping(0.0), torch.randn(5, 6, 4), torch.arange(5) % 3
    twin.load_state_dict(model.state_dict())
    found = gradients(model, fa_runner.attach(model, "MeZO", example=x, dropout=False), x, y)
    assert_same(found, gradients(twin, fa_runner.attach(twin, "MeZO", example=x), x, y), 0)
    assert_same(model.state_dict(), twin.state_dict(), 0)
    assert model.norm.num_batches_tracked == 1
    assert model.recurrent.dropout == 0.5 and all(module.training for module in model.modules())


class Centring(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.1)
        return F.dropout(x - self.mean, self.rate, self.training)


class Masking(nn.Module):
    """Its buffer is a constant."""

    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.register_buffer("mask", torch.tensor([1.0, 1.0, 1.0, 0.0]))

    def forward(self, x):
        return F.dropout(x * self.mask, self.rate, self.training)


def test_without_dropout_modules_still_update_their_buffers():
    def build(rate):
        normalised = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        return nn.Sequential(normalised, Centring(0.0), Masking(rate), nn.Linear(4, 3))

    model, twin, x, y = build(0.5), build(0.0), torch.randn(5, 4), torch.arange(5) % 3
    twin.load_state_dict(model.state_dict())
    found = gradients(model, fa_runner.attach(model, "MeZO", example=x, dropout=False), x, y)
    assert_same(found, gradients(twin, fa_runner.attach(twin, "MeZO", example=x), x, y), 0)
    assert_same(model.state_dict(), twin.state_dict(), 0)
    assert model[1].mean.all()


def test_dropout_that_shares_a_module_with_statistics_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), Centring(0.5), nn.Linear(4, 3))
    with pytest.raises(fa_runner.SetupError, match=r"Dropout cannot be turned off in .?1"):
        fa_runner.attach(model, "MeZO", example=torch.randn(5, 4), dropout=False)
