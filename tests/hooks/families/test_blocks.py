"""`network.blocks`, against the model itself and against the hooks."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES, Case
from nets import assert_same, batch, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import models

pytestmark = pytest.mark.filterwarnings("ignore:.* no tap of their own")


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 8), nn.Linear(8, 7)
        self.w, self.v, self.bias = (nn.Parameter(torch.randn(s)) for s in [(7, 7), (4, 7), 4])

    def forward(self, x):
        h = F.dropout(F.relu(self.a(x.view(x.size(0), -1))), 0.3, self.training)
        return F.linear(torch.tanh(torch.tanh(self.b(h)) @ self.w), self.v, self.bias)


OTHERS = {
    "functional": (Functional, (2, 3)),
    "our gru": (lambda: models.gru((3, 6), 4, width=7, depth=2), (3, 6)),
    "our transformer": (lambda: models.transformer((3, 6), 4, width=8, dropout=0.2), (3, 6)),
}
NAMES = [*OTHERS, "resnet18", "our vit", "gpt2", "vgg", "encoder, time first", "nn.LSTM", "nn.GRU"]


@pytest.fixture(params=NAMES)
def case(request, monkeypatch, doubles_by_default):
    if request.param in OTHERS:
        monkeypatch.setitem(ARCHITECTURES, request.param, OTHERS[request.param])
    case = Case(request.param)
    if request.param == "gpt2":
        case.x["attention_mask"] = (
            torch.arange(3) < torch.tensor([[3], [1], [2], [3], [2]])
        ).long()
        case.y = case.y.where(case.x["attention_mask"] > 0, -100)
    return case


def chained(network, x):
    values = []
    for block in network.blocks:
        values.append(x := block(x))
    return values


class Chained(fa_runner.PassRule):
    """Sends each tap the signal that it is given, and predicts block by block."""

    signals = None

    def train(self, network, x, y):
        logits = chained(network, x)[-1]
        network.backward(loss := network.loss(logits), self.signals)
        return logits, loss

    def predict(self, network, x):
        return chained(network, x)[-1]


def logits_of(model, x):
    return model(**x).logits if isinstance(x, dict) else model(x)


def first(x, size):
    return {key: value[:size] for key, value in x.items()} if isinstance(x, dict) else x[:size]


def test_chained_blocks_equal_the_model_for_any_batch_in_training_and_evaluation(case):
    plain, rule = copy.deepcopy(case.model), case.attach(Chained)
    for size, training in ((5, True), (2, True), (3, False), (1, False)):
        x = first(case.x, size)
        torch.manual_seed(size)
        expected = logits_of(plain.train(training), x)
        torch.manual_seed(size)
        case.model.train(training)
        with torch.set_grad_enabled(training):
            found = rule.backward(case.loss, x, case.y[:size])[0] if training else rule.predict(x)
        assert_same(found, expected)
        assert_same(case.model.state_dict(), plain.state_dict())  # statistics have moved once


@pytest.mark.parametrize("inner", ["BP", "FA"])
def test_chained_blocks_give_the_hooks_gradients(case, inner, monkeypatch):
    from fa_runner.hooks.families.tapped import DirectFamily

    signals, send = {}, DirectFamily._send
    monkeypatch.setattr(
        DirectFamily,
        "_send",
        lambda f, tap, *rest: signals.setdefault(tap.name, send(f, tap, *rest)),
    )
    hooked = case.attach("DFA", inner=inner)
    expected, taps = case.gradients(hooked), [tap.name for tap in hooked.plan.taps]
    hooked.remove()
    monkeypatch.setattr(Chained, "signals", signals)
    rule = case.attach(Chained, inner=inner, taps=taps)
    case.model.zero_grad()
    torch.manual_seed(1)
    rule.backward(case.loss, case.x, case.y)
    assert taps
    assert_same({n: p.grad for n, p in case.model.named_parameters()}, expected, 1e-8)


def with_blocks(use, model, x=None, y=None, *, declared=False, **options):
    def train(self, network, x, y):
        found.append(use(network, x))
        return x, torch.zeros(())

    found, (x, y) = [], batch() if x is None else (x, y)
    mode = type("Mine", (fa_runner.PassRule,), {"train": train, "needs_blocks": declared})
    rule = fa_runner.attach(model, mode, example=x, **options)
    rule.backward(F.cross_entropy, x, y)
    return found[0], rule


def test_a_block_has_its_name_its_input_shape_and_its_parameters():
    model = Functional().double()
    blocks, _ = with_blocks(lambda network, x: network.blocks, model, *batch(2, 3))
    assert [block.name for block in blocks] == ["a:relu", "b:tanh", "w:tanh", "output"]
    assert [block.input_shape for block in blocks] == [(2, 3), (8,), (7,), (7,)]
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [sorted(names[p] for p in block.parameters()) for block in blocks] == [
        *(["a.bias", "a.weight"], ["b.bias", "b.weight"], ["w"], ["bias", "v"])
    ]


def test_dropout_masks_stay_within_a_step_and_change_between_steps():
    def twice(network, x):
        h = torch.ones(5, 7).double()
        return network.blocks[-1](h), network.blocks[-1](h)

    model = mlp(nn.Dropout())
    (one, again), rule = with_blocks(twice, model)
    rule.remove()
    assert torch.equal(one, again)
    assert not torch.equal(one, with_blocks(twice, model)[0][0])


def pulled_back(network, x):
    h = torch.ones(5, 8, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(network.blocks[1](h).sum(), h)[0]


def test_a_gradient_reaches_a_blocks_input_by_the_inner_rule():
    model = mlp()
    slopes = (1 - model[2](torch.ones(5, 8).double()).tanh() ** 2).detach()
    found, rule = with_blocks(pulled_back, copy.deepcopy(model), inner="BP")
    assert_same(found, slopes @ model[2].weight)
    found, rule = with_blocks(pulled_back, copy.deepcopy(model), declared=True)
    assert_same(found, slopes @ rule.feedback["2"])
    with pytest.raises(RuntimeError, match="needs_blocks = True"):
        with_blocks(pulled_back, model)


def test_no_gradient_passes_from_block_to_block():
    def through_two(network, x):
        network.backward(network.blocks[1](2 * network.blocks[0](x)).sum())

    with pytest.raises(RuntimeError, match="No gradient may pass"):
        with_blocks(through_two, mlp(), inner="BP")
    model = mlp()
    _, rule = with_blocks(lambda n, x: n.backward(chained(n, x)[-1].sum()), model, inner="BP")
    assert [layer.weight.grad is None for layer in model[::2]] == [True, True, False]
    assert [wire.signal for wire in rule.wiring] == ["no signal", "no signal", "true gradient"]


def test_a_signal_for_a_block_that_has_run_twice_is_refused():
    def twice(network, x):
        h, _ = network.blocks[0](x), network.blocks[0](-x)
        network.backward(torch.zeros(()), {"1": h.detach()})

    with pytest.raises(fa_runner.SetupError, match="has run twice"):
        with_blocks(twice, mlp())


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Between(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.a, self.act, self.b, self.middle = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4), middle

    def forward(self, x):
        return self.b(self.middle(self.act(self.a(x))))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("middle", "cause"), [(Sign.apply, "SignBackward is applied"), (Counting(), "other values")]
)
def test_what_cannot_be_cut_is_refused_by_name_and_only_if_blocks_are_needed(middle, cause):
    model, options = Between(middle).double(), {"taps": ["act"], "inner": "BP"}
    with_blocks(lambda network, x: network.run(x), model, **options)[1].remove()
    with pytest.raises(fa_runner.SetupError, match=f"Mine needs blocks, and Between.*{cause}"):
        with_blocks(None, model, declared=True, **options)


def test_a_function_in_a_module_of_its_own_keeps_its_backward_pass():
    straight = type("Straight", (nn.Module,), {"forward": lambda self, x: Sign.apply(x)})
    model = Between(straight()).double()
    found, _ = with_blocks(pulled_back, model, taps=["act"], inner="BP")
    assert_same(found, model.b.weight.sum(0).expand(5, 8))


def test_a_branch_on_values_is_followed_for_each_batch_and_never_frozen():
    model = Between(lambda h: h if h.sum() > 0 else -h).double()
    plain, (x, _) = copy.deepcopy(model), batch()
    rule = fa_runner.attach(model, Chained, example=x, taps=["act"])
    for inputs in (9 * x, -9 * x):
        assert_same(rule.predict(inputs), plain(inputs))
    rule.remove()
    with pytest.raises(fa_runner.SetupError, match="branches on its input's values"):
        with_blocks(lambda n, x: n.blocks[1](-n.blocks[0](x)), model, taps=["act"])


def test_another_batch_size_than_the_present_is_refused():
    with pytest.raises(fa_runner.SetupError, match=r"takes the shape \(5, 6\)"):
        with_blocks(lambda network, x: network.blocks[0](x[:2]), mlp())


def test_weights_that_several_blocks_share_get_the_gradient_of_each():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.shift = mlp(), nn.Parameter(torch.randn(()).double())

        def forward(self, x):
            shift = self.shift.exp()
            return self.layers[2:](self.layers[:2](x + shift) + shift)

    def second(network, x):
        network.backward(network.blocks[1](torch.zeros(5, 8).double()).sum())

    model = Shared()
    with_blocks(second, model, taps=["layers.1", "layers.3"], inner="BP")[1].remove()
    expected = model.layers[2:4](model.shift.exp().expand(5, 8)).sum()
    assert_same(model.shift.grad, torch.autograd.grad(expected, model.shift)[0])


def test_torch_func_cannot_go_round_the_inner_rule():
    with pytest.raises(fa_runner.SetupError, match=r"torch\.func"):
        with_blocks(lambda n, x: torch.func.vjp(n.blocks[0], x), mlp(), declared=True)


def test_the_first_block_takes_inputs_by_their_names():
    class Two(nn.Sequential):
        def forward(self, a, b):
            return super().forward(a - b)

    def both_orders(network, x):
        return [network.blocks[0](given) for given in (x, dict(reversed(x.items())))]

    (a, y), (b, _) = batch(), batch()
    assert_same(*with_blocks(both_orders, Two(*mlp()), {"a": a, "b": b}, y)[0])


def test_blocks_predict_in_inference_mode():
    model, (x, _) = mlp(nn.BatchNorm1d(7)).eval(), batch()
    expected, rule = model(x), fa_runner.attach(model, Chained, example=x)
    with torch.inference_mode():
        assert_same(rule.predict(x.clone()), expected)
