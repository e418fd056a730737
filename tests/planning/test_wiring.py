"""Never silent backprop: what the dry run finds, refuses and reports."""

import copy

import pytest
import torch
from nets import assert_same, batch, copy_weights_to_feedback, gradients, mlp
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fa_runner
from fa_runner import SetupError, rules


class Net(nn.Module):
    """fc1, then `middle(self, h)`, then head."""

    def __init__(self, middle, **parts):
        super().__init__()
        self.fc1, self.head, self._middle = nn.Linear(6, 6), nn.Linear(6, 4), [middle]
        for name, part in parts.items():
            setattr(self, name, part)
        self.double()

    def forward(self, x):
        return self.head(self._middle[0](self, self.fc1(x)))


class NormView(torch.autograd.Function):
    """Its name has the words of harmless operations."""

    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return inputs @ weight.T

    @staticmethod
    def backward(ctx, delta):
        inputs, weight = ctx.saved_tensors
        return delta @ weight, delta.T @ inputs


def square():
    return nn.Parameter(torch.randn(6, 6))


def signals(rule):
    return {wire.layer: wire.signal for wire in rule.wiring}


HIDDEN = {
    "custom function": lambda: Net(lambda m, h: NormView.apply(h, m.part), part=square()),
    "custom function of a vector": lambda: Net(
        lambda m, h: NormView.apply(h, m.part).expand(-1, 6), part=nn.Parameter(torch.ones(1, 6))
    ),
    "bilinear": lambda: Net(lambda m, h: m.part(h, h), part=nn.Bilinear(6, 6, 6)),
    "frozen": lambda: Net(lambda m, h: torch.cdist(h, m.part), part=square().requires_grad_(False)),
    "chosen by the data": lambda: Net(lambda m, h: h @ m.part[h[0].argsort()], part=square()),
    "broadcast": lambda: Net(lambda m, h: (h[:, None] * m.part).sum(2), part=square()),
    "prototypes": lambda: Net(lambda m, h: (h[:, None] - m.part).square().sum(2), part=square()),
    "vector readout": lambda: Net(
        lambda m, h: (h * m.part).sum(1, True).expand(-1, 6), part=nn.Parameter(torch.ones(6))
    ),
    "unused": lambda: Net(lambda m, h: h, part=square()),
}


@pytest.mark.parametrize("case", HIDDEN)
@pytest.mark.parametrize("mode", ["FA", "DFA"])
def test_a_weight_out_of_reach_is_refused_until_backprop_is_accepted(case, mode):
    model, (x, y) = HIDDEN[case](), batch()
    with pytest.raises(SetupError, match=r"(?s)cannot reach part.*backprop=\['part"):
        fa_runner.attach(model, mode, example=x)
    rule = fa_runner.attach(model, mode, example=x, backprop=["part"])
    assert gradients(model, rule, x, y)["fc1.weight"].any()
    if mode == "FA" and case != "unused":
        assert "backprop from part" in signals(rule)["fc1"]


def test_taps_lie_after_functional_activations():
    model, (x, y) = Net(lambda m, h: m.fc2(h.relu()).tanh(), fc2=nn.Linear(6, 6)), batch()
    rule = fa_runner.attach(model, "DFA", example=x)
    assert list(rule.feedback) == ["fc2:input", "head:input"]
    error = ((model(x).softmax(1) - F.one_hot(y, 4)) / 5).detach()
    with torch.no_grad():
        delta = error @ rule.feedback["fc2:input"] * (model.fc1(x) > 0)
    assert_same(gradients(model, rule, x, y)["fc1.weight"], delta.T @ x)


def test_a_shared_activation_is_no_tap():
    model = Net(lambda m, h: m.act(m.fc2(m.act(h))), fc2=nn.Linear(6, 6), act=nn.ReLU())
    with pytest.raises(SetupError, match="reached 2 times"):
        fa_runner.attach(model, "DFA", example=batch()[0], taps=["act"])
    rule = fa_runner.attach(model, "DFA", example=batch()[0])
    assert list(rule.feedback) == ["fc2:input", "head:input"]


def test_a_tap_that_a_skip_passes_is_refused():
    model = Net(lambda m, h: h + m.act(m.fc2(h)), fc2=nn.Linear(6, 6), act=nn.ReLU())
    with pytest.raises(SetupError, match="skip connection passes a tap: 'fc1'"):
        fa_runner.attach(model, "DFA", example=batch()[0], taps=["act", "head:input"])


def test_a_pass_that_misses_or_repeats_a_tap_raises():
    def middle(model, h):
        for _ in range(model.repeats):
            h = model.act(h)
        return h

    model, (x, _) = Net(middle, act=nn.Tanh(), repeats=1), batch()
    fa_runner.attach(model, "DFA", example=x)
    for model.repeats, message in ((0, "not reached"), (2, "reached twice")):
        with pytest.raises(RuntimeError, match=message):
            model(x)
    with pytest.raises(RuntimeError, match="outside a call of the model"):
        model.forward(x)


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("last", "logits_loss", "loss"),
    [
        (nn.LogSoftmax(1), F.cross_entropy, F.nll_loss),
        (Applied(lambda z: z.softmax(1).log().squeeze()), F.cross_entropy, F.nll_loss),
        (nn.Sigmoid(), lambda z, y: F.softplus(-z).mean(), lambda p, y: -p.log().mean()),
    ],
)
def test_the_error_is_taken_before_a_final_softmax_or_sigmoid(last, logits_loss, loss):
    model, (x, y) = mlp(), batch()
    squashed = copy.deepcopy(model).append(last)
    expected = gradients(model, fa_runner.attach(model, "DFA", example=x), x, y, logits_loss)
    assert_same(
        gradients(squashed, fa_runner.attach(squashed, "DFA", example=x), x, y, loss), expected
    )


def test_a_model_that_returns_its_loss_needs_output():
    with pytest.raises(SetupError, match="output="):
        fa_runner.attach(mlp().append(Applied(torch.sum)), "DFA", example=batch()[0])


@pytest.mark.parametrize("mode", ["FA", "DFA"])
def test_changes_after_the_dry_run_do_not_bring_backprop_back(mode):
    model = Net(
        lambda m, h: h @ m.fc2.weight if m.bypass else m.fc2(h), fc2=nn.Linear(6, 6), bypass=False
    )
    x, y = batch()
    early = copy.deepcopy(model)
    rule = fa_runner.attach(model, mode, example=x, taps=["head:input"])
    for network in (model, early):
        network.fc2.register_forward_pre_hook(lambda module, args: 2 * args[0])
    early_rule = fa_runner.attach(early, mode, example=x, taps=["head:input"])
    assert_same(gradients(model, rule, x, y), gradients(early, early_rule, x, y), 0)
    model.bypass = True
    with pytest.raises(RuntimeError, match="'fc2' was used without calling"):
        model(x)
    model.head = nn.Linear(6, 2).double()
    with pytest.raises(RuntimeError, match="have changed"):
        model(x)


def test_pepita_needs_a_call_of_the_whole_model():
    model, (x, _) = mlp(), batch()
    fa_runner.attach(model, "PEPITA", example=x)
    with pytest.raises(RuntimeError, match="outside a call of the model"):
        model.forward(x)


def test_kolen_pollack_needs_a_call_of_the_whole_model():
    model, (x, _) = mlp(), batch()
    fa_runner.attach(model, "KP", example=x)
    with pytest.raises(RuntimeError, match="whole model"):
        model.forward(x)


def test_a_model_that_returns_more_than_logits_needs_output():
    class Both(Net):
        def forward(self, x, scale):
            return {"logits": super().forward(x * scale), "inputs": x}

    model, example = Both(lambda m, h: h.tanh()), {"x": batch()[0], "scale": 2}
    with pytest.raises(SetupError, match="output="):
        fa_runner.attach(model, "DFA", example=example)
    with pytest.warns(UserWarning, match="other outputs"):
        rule = fa_runner.attach(model, "DFA", example=example, output="head")
    assert signals(rule) == {"fc1": "DFA at tap head:input", "head": "true gradient"}


def test_different_rules_in_one_model():
    sizes = [nn.Linear(6, 6) for _ in range(5)]
    model = nn.Sequential(*(m for fc in sizes for m in (fc, nn.Tanh())), nn.Linear(6, 4)).double()
    x, y = batch()
    layers = {"0": "shallow", "2": rules.DRTP(gain=3), "4": "DFA", "10": "BP"}
    rule = fa_runner.attach(model, "FA", example=x, layers=layers)
    assert list(signals(rule).values()) == [
        *("frozen", "DRTP at tap 3", "DFA at tap 5"),
        *("FA from 8", "backprop from 10", "true gradient"),
    ]
    actual = gradients(model, rule, x, y)
    with torch.no_grad():
        slope = {index: 1 - model[: index + 2](x) ** 2 for index in (2, 4, 6, 8)}
        e = (model(x).softmax(1) - F.one_hot(y, 4)) / 5
        delta8 = e @ model[10].weight * slope[8]
    assert "0.bias" not in actual
    assert_same(actual["8.bias"], delta8.sum(0))
    assert_same(actual["6.bias"], (delta8 @ rule.feedback["8"] * slope[6]).sum(0))
    assert_same(actual["4.bias"], (e @ rule.feedback["5"] * slope[4]).sum(0))
    assert_same(
        actual["2.bias"], (F.one_hot(y, 4).double() / 5 @ rule.feedback["3"] * slope[2]).sum(0)
    )


def test_a_shared_weight_has_one_feedback_matrix():
    model, (x, y) = Net(lambda m, h: m.fc2(h.tanh()).tanh(), fc2=nn.Linear(6, 6)), batch()
    model.fc2.weight = model.fc1.weight
    backprop = gradients(model, None, x, y)
    rule = fa_runner.attach(model, "KP", example=x)
    assert len(list(rule.parameters())) == 2
    copy_weights_to_feedback(model, rule)
    assert_same(gradients(model, rule, x, y), backprop)


def test_shallow_trains_a_tied_weight_as_the_output_layers_alone():
    model = nn.Sequential(nn.Embedding(4, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4)).double()
    model[3].weight, tokens = model[0].weight, torch.arange(4)
    with pytest.raises(SetupError, match=r"both train and freeze 0\.weight"):
        fa_runner.attach(model, "FA", example=tokens, layers={"0": "shallow"})
    rule = fa_runner.attach(model, "shallow", example=tokens)
    found = gradients(model, rule, tokens, tokens)
    error = (model(tokens).softmax(1) - torch.eye(4)) / 4
    assert_same(found, {"0.weight": error.T @ model[:3](tokens), "3.bias": error.sum(0)})
    assert signals(rule) == {"0": "no signal", "1": "frozen", "3": "true gradient"}


def test_a_registered_layer():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = square()

        def forward(self, x):
            return x @ self.kernel.triu()

    model, (x, y) = Net(lambda m, h: m.part(h), part=Masked()), batch()
    fa_runner.register_layer(Masked, lambda module, x, w: x @ w, weight="kernel")
    with pytest.raises(SetupError, match="does not give the output of 'part'"):
        fa_runner.attach(model, "FA", example=x)
    fa_runner.register_layer(Masked, lambda module, x, w: x @ w.triu(), weight="kernel")
    rule = fa_runner.attach(model, "FA", example=x)
    found = gradients(model, rule, x, y)
    assert_same(
        found["fc1.bias"],
        found["head.bias"] @ rule.feedback["head"] @ rule.feedback["part"].triu().T,
    )


@pytest.mark.parametrize("mode", ["FA", "brSF", "DFA"])
def test_activation_checkpointing_changes_nothing(mode):
    block = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
    model, (x, y) = Net(lambda m, h: m.block(h), block=block), batch()
    twin = copy.deepcopy(model)
    twin._middle = [lambda m, h: checkpoint(m.block, h, use_reentrant=False)]
    found = [gradients(m, fa_runner.attach(m, mode, example=x), x, y) for m in (model, twin)]
    assert_same(*found)


@pytest.mark.parametrize("mode", ["FA", "DFA"])
def test_a_deep_copy_keeps_the_rule_and_cannot_take_another(mode):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x)
    twin = copy.deepcopy(model)
    assert_same(gradients(twin, None, x, y), gradients(model, rule, x, y), 0)
    with pytest.raises(SetupError, match="already has a rule"):
        fa_runner.attach(twin, "BP", example=x)


def test_the_dry_run_leaves_batch_statistics_and_modes_alone():
    model = mlp(nn.BatchNorm1d(7), nn.Dropout())
    model[5].eval()
    before = copy.deepcopy(model.state_dict())
    fa_runner.attach(model, "DFA", example=batch(size=1)[0])
    assert_same(model.state_dict(), before, 0)
    assert (model[4].training, model[5].training) == (True, False)


def test_an_example_that_does_not_fit_is_named():
    with pytest.raises(SetupError, match=r"example of shape \(5, 9\)"):
        fa_runner.attach(mlp(), "FA", example=batch(9)[0])
