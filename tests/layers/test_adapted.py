"""The gradients of LoRA's A and B under the rules, against formulas; and what they cost."""

import peft
import pytest
import torch
from nets import assert_same, awake, batch, gradients, mlp
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

import fa_runner
from fa_runner.cost import count_pass

RANK = 2
SCALE = 3.0


def adapted(model, targets=("0", "2")):
    """B does not start at zero here, so that A has a gradient."""
    is_transposed = isinstance(model[0], Conv1D)
    config = peft.LoraConfig(
        r=RANK,
        lora_alpha=RANK * SCALE,
        target_modules=list(targets),
        init_lora_weights=False,
        fan_in_fan_out=is_transposed,
    )
    return peft.inject_adapter_in_model(config, model).double()


def factors(layer):
    return layer.lora_A.default.weight.detach(), layer.lora_B.default.weight.detach()


class ByHand:
    """A net of two adapted layers with tanh, and a frozen output layer."""

    def __init__(self, model, x, y):
        self.model = model
        self.is_transposed = isinstance(model[0].base_layer, Conv1D)
        self.weights = []
        self.h = [x]
        for layer in (model[0], model[2]):
            down, up = factors(layer)
            weight = self.as_rows(layer.base_layer.weight) + SCALE * up @ down
            self.weights.append(weight)
            self.h.append(torch.tanh(self.h[-1] @ weight.T + layer.base_layer.bias))
        self.targets = F.one_hot(y, 4).double()
        self.error = self.error_of(model[4](self.h[2]))

    def as_rows(self, matrix):
        return matrix.T if self.is_transposed else matrix

    def error_of(self, logits):
        return (logits.softmax(1) - self.targets) / len(logits)

    def delta(self, index, signal):
        return signal * (1 - self.h[index + 1] ** 2)

    def gradients(self, signals):
        """From what each hidden activity receives."""
        found = {}
        for index, name in enumerate("02"):
            down, up = factors(self.model.get_submodule(name))
            of_weight = self.delta(index, signals[index]).T @ self.h[index]
            found[f"{name}.lora_A.default.weight"] = SCALE * up.T @ of_weight
            found[f"{name}.lora_B.default.weight"] = SCALE * of_weight @ down.T
        return found


def transposed():
    return nn.Sequential(Conv1D(8, 6), nn.Tanh(), Conv1D(7, 8), nn.Tanh(), nn.Linear(7, 4))


@pytest.mark.parametrize("build", [mlp, transposed])
@pytest.mark.parametrize("mode", ["BP", "FA", "uSF"])
def test_a_layerwise_rule_sends_delta_past_the_adapter_through_one_matrix(build, mode):
    model = adapted(build())
    x, y = batch()
    rule = fa_runner.attach(model, mode, example=x)
    model[2].lora_B.default.weight.data *= -5  # which a feedback that follows W + sBA has to see
    hand = ByHand(model, x, y)
    found = gradients(model, rule, x, y)
    hidden, output = hand.weights[1], model[4].weight
    if mode != "BP":
        hidden, output = hand.as_rows(rule.feedback["2"]), rule.feedback["4"]
    if mode == "uSF":
        assert hidden.sign().equal(hand.weights[1].sign())
    upper = hand.error @ output
    assert_same(found, hand.gradients([hand.delta(1, upper) @ hidden, upper]))


@pytest.mark.parametrize(
    ("mode", "options"), [("DFA", {}), ("DRTP", {}), ("DRTP", {"update_in_forward": True})]
)
def test_a_direct_rule_reaches_both_factors_from_the_layers_tap(mode, options):
    model = adapted(mlp())
    x, y = batch()
    hand = ByHand(model, x, y)
    rule = fa_runner.attach(model, mode, example=x, **options)
    source = hand.error if mode == "DFA" else hand.targets / len(y)
    expected = hand.gradients([source @ rule.feedback[tap] for tap in "13"])
    assert_same(gradients(model, rule, x, y), expected)


def test_a_local_loss_reaches_both_factors_of_its_own_layer():
    model = adapted(mlp())
    x, y = batch()
    hand = ByHand(model, x, y)
    rule = awake(fa_runner.attach(model, "local", example=x))
    heads = [rule.modules[tap][1] for tap in "13"]
    pairs = zip(heads, hand.h[1:], strict=True)
    signals = [hand.error_of(head(h)) @ head.weight for head, h in pairs]
    assert_same(gradients(model, rule, x, y), hand.gradients(signals))


def test_a_convolutions_adapter_gets_what_fa_gives_the_sum_of_its_weights():
    convolutions = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 5, 3, stride=2)
    layers = convolutions[0], nn.Tanh(), convolutions[1], nn.Tanh(), nn.Flatten(), nn.Linear(20, 4)
    model = adapted(nn.Sequential(*layers))
    x, y = batch(2, 6, 6)
    rule = fa_runner.attach(model, "FA", example=x)
    found = gradients(model, rule, x, y)
    with rule.paused(), torch.no_grad():
        lower, upper = model[:2](x), model[:4](x)
        error = (model(x).softmax(1) - F.one_hot(y, 4)) / len(y)
    delta = (error @ rule.feedback["5"]).view_as(upper) * (1 - upper**2)
    signal = nn.grad.conv2d_input(lower.shape, rule.feedback["2"], delta, stride=2)
    of_weight = nn.grad.conv2d_weight(x, (4, 2, 3, 3), signal * (1 - lower**2), padding=1).flatten(
        1
    )
    down, up = (factor.flatten(1) for factor in factors(model[0]))
    assert_same(found["0.lora_A.default.weight"].flatten(1), SCALE * up.T @ of_weight)
    assert_same(found["0.lora_B.default.weight"].flatten(1), SCALE * of_weight @ down.T)


def test_the_angle_is_that_of_both_factors_together_and_frozen_layers_have_none():
    model = adapted(mlp())
    x, y = batch()
    true = gradients(model, None, x, y)
    rule = fa_runner.attach(model, "DFA", example=x)
    own = gradients(model, rule, x, y)
    angles = fa_runner.alignment(rule, F.cross_entropy, x, y)
    assert list(angles) == ["0", "2", "4"]
    assert angles["4"]["gradient"] is None
    for name in "02":
        keys = [key for key in true if key.startswith(name)]
        a, b = (torch.cat([found[key].flatten() for key in keys]) for found in (own, true))
        expected = F.cosine_similarity(a, b, dim=0).acos().rad2deg()
        assert angles[name]["gradient"] == pytest.approx(float(expected))


def test_the_wiring_has_one_row_for_an_adapted_layer():
    model = adapted(mlp(), targets=["2"])
    rule = fa_runner.attach(model, "DFA", example=batch()[0])
    assert [(wire.layer, wire.kind, wire.signal) for wire in rule.wiring] == [
        ("0", "linear", "frozen"),
        ("2", "linear + LoRA", "DFA at tap 3"),
        ("4", "linear", "frozen"),
    ]


@pytest.mark.parametrize(
    ("mode", "waits_for"),
    [("BP", "backward"), ("FA", "backward"), ("DFA", "output"), ("DRTP", "nothing")],
)
def test_the_cost_has_no_gradient_of_a_frozen_weight(mode, waits_for):
    model = adapted(mlp())
    x, y = batch(size=7)
    rule = fa_runner.attach(model, mode, example=x[:3])
    rule.loss_scale = 1

    def pass_on(samples):
        return lambda: rule.backward(F.cross_entropy, x[:samples], y[:samples], range(samples))

    cost = count_pass(rule, pass_on, 7, 7)
    adapters = RANK * (6 + 8) + RANK * (8 + 7)
    forward = 6 * 8 + 8 * 7 + 7 * 4 + adapters
    of_adapters = adapters + RANK * (8 + 7)  # their gradients, and δ from each B to its A
    signals = {"BP": 7 * 4 + 8 * 7 + RANK * 8, "FA": 7 * 4 + 8 * 7}.get(mode, 4 * (8 + 7))
    assert (cost.flops, cost.waits_for) == (2 * (forward + of_adapters + signals), waits_for)
    assert cost.reached == {weight for weight in model.parameters() if weight.requires_grad}
