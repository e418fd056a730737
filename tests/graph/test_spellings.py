"""How a model is spelled changes nothing."""

import copy
import random

import pytest
import torch
from nets import assert_same, batch, copy_weights_to_feedback, gradients
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import SetupError

ACTIVATIONS = [
    (nn.ReLU, F.relu),
    (lambda: nn.ReLU(inplace=True), torch.relu_),
    (nn.Tanh, lambda h: h.tanh()),
    (nn.SiLU, lambda h: h * torch.sigmoid(h)),
    (nn.GELU, F.gelu),
]
THINNINGS = [
    (nn.Identity, lambda h: h),
    (lambda: nn.Dropout(0.3), lambda h: F.dropout(h, 0.3)),
    (lambda: nn.MaxPool1d(3, 1, 1), lambda h: F.max_pool1d(h, 3, 1, 1)),
]
BLOCKS = {
    "plain": lambda f, g, h: f(h),
    "skip": lambda f, g, h: h + g(f(h).sin()),
    "branches": lambda f, g, h: f(h).sin() + g(h),
    "gate": lambda f, g, h: f(h).sigmoid() * g(h),
}


class Random(nn.Module):
    """Blocks that each end in an activation and a thinning. Layers may be shared."""

    def __init__(self, seed, spelling):
        super().__init__()
        draw, self.spelling = random.Random(seed), spelling
        torch.manual_seed(seed)
        self.layers, self.head = nn.ModuleList(nn.Linear(6, 6) for _ in range(5)), nn.Linear(6, 4)
        self.parts, self.blocks = nn.ModuleDict(), []
        for index in range(draw.randint(2, 4)):
            kind, used = draw.choice(list(BLOCKS.values())), draw.choices(range(5), k=2)
            ends = []
            for role, choices in (("act", ACTIVATIONS), ("thin", THINNINGS)):
                module, function = choices[which := draw.randrange(len(choices))]
                key = f"{role}{which if spelling == 'shared modules' else index}"
                if "modules" in spelling:
                    function = self.parts[key] = self.parts[key] if key in self.parts else module()
                ends.append(function)
            self.blocks.append((kind, used, *ends))
        self.double()

    def forward(self, h, at_tap=lambda h: h):
        for kind, used, activation, thinning in self.blocks:
            h = kind(*(self.spelled(self.layers[index]) for index in used), h)
            h = thinning(at_tap(activation(h)))
        return self.spelled(self.head)(h)

    def spelled(self, layer):
        if self.spelling != "functions, weights too":
            return layer
        return lambda h: F.linear(h, layer.weight, layer.bias)


def seeded_gradients(model, x, y):
    torch.manual_seed(1)
    return gradients(model, None, x, y)


def dfa_by_its_formula(model, matrices, x, y):
    tapped = []
    torch.manual_seed(1)
    model.zero_grad()
    output = model(x, lambda h: tapped.append(h) or h.detach())
    error = (output.detach().softmax(1) - F.one_hot(y, 4)) / len(y)
    local = sum((h * (error @ b)).sum() for h, b in zip(tapped, matrices, strict=True))
    (F.cross_entropy(output, y) + local).backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("seed", range(25))
def test_random_networks_in_every_spelling(seed):
    (x, y), reference = batch(), Random(seed, "functions")
    matrices = [torch.randn(4, 6, dtype=torch.float64) for _ in reference.blocks]
    backprop, formula = (
        seeded_gradients(reference, x, y),
        dfa_by_its_formula(reference, matrices, x, y),
    )
    aligned, with_inner_fa = [], []
    for spelling in ("modules", "shared modules", "functions", "functions, weights too"):
        model = Random(seed, spelling)
        rule = fa_runner.attach(model, "FA", example=x)
        aligned.append(seeded_gradients(model, x, y))
        copy_weights_to_feedback(model, rule)
        assert_same(seeded_gradients(model, x, y), backprop)
        for inner in ("BP", "FA"):
            rule.remove()
            rule = fa_runner.attach(model, "DFA", example=x, inner=inner)
            for tap, matrix in zip(rule.plan.taps, matrices, strict=True):
                rule.feedback[tap.name].copy_(matrix)
            if inner == "BP":
                assert_same(seeded_gradients(model, x, y), formula)
        with_inner_fa.append(seeded_gradients(model, x, y))
    for found in (aligned, with_inner_fa):
        assert_same(found[1:], found[:1] * 3)


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(2, 3, 3), nn.Conv2d(3, 4, 2)
        self.fc1, self.fc2 = nn.Linear(16, 7), nn.Linear(7, 4)
        self.double()

    def forward(self, x):
        h = F.relu(self.conv2(F.max_pool2d(F.relu(self.conv1(x)), 2)))
        return self.fc2(F.dropout(self.fc1(h.flatten(1)).tanh(), 0.2))


def test_a_modules_port_keeps_its_name_where_it_is_the_same_place():
    x = batch(2, 8, 8)[0]
    for position, names in (
        ("activation", ["conv1:relu", "fc1:input", "fc1:tanh"]),
        ("input", ["conv2:input", "fc1:input", "fc2:input"]),
    ):
        rule = fa_runner.attach(LeNet(), "DFA", example=x, tap_position=position)
        assert list(rule.feedback) == names
    # A head reads a map otherwise than a vector.
    assert fa_runner.attach(LeNet(), "predsim", example=x).wiring[1].signal.endswith("conv2:relu")
    assert "fc1:tanh" in fa_runner.attach(LeNet(), "DFA", example=x, taps=["fc1:tanh"]).feedback


def test_an_activation_module_is_tapped_at_its_output_whatever_it_is_made_of():
    class Scaled(nn.Module):
        def forward(self, x):
            return 1.7 * torch.tanh(x)

    model = nn.Sequential(nn.Linear(6, 8), Scaled(), nn.Linear(8, 4)).double()
    assert list(fa_runner.attach(model, "DFA", example=batch()[0]).feedback) == ["1"]
    assert "forward" not in vars(model)


def test_a_state_from_taps_at_modules_loads_where_its_shape_allows():
    x, former = batch(2, 8, 8)[0], ["conv2:input", "fc1:input", "fc2:input"]
    saved = fa_runner.attach(LeNet(), "DFA", example=x, taps=former, seed=3).state_dict()
    with pytest.raises(SetupError, match="another rule, model or taps"):
        fa_runner.attach(LeNet(), "DFA", example=x).load_state_dict(saved)

    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc0, self.fc1, self.fc2 = nn.Linear(6, 7), nn.Linear(7, 7), nn.Linear(7, 4)

        def forward(self, x):
            h = F.relu(self.fc0(x))
            return self.fc2(h + self.fc1(h))

    model, x = Forked().double(), batch()[0]
    saved = fa_runner.attach(
        copy.deepcopy(model), "DFA", example=x, taps=["fc0", "fc2:input"], seed=3
    ).state_dict()
    rule = fa_runner.attach(model, "DFA", example=x)
    rule.load_state_dict(saved)
    assert_same(rule.feedback["fc0:relu"], saved["fc0/matrix"], 0)


def test_a_tap_after_a_function_survives_a_copy_a_whole_graph_and_removal():
    model, (x, y) = LeNet().eval(), batch(2, 8, 8)
    backprop = seeded_gradients(model, x, y)
    rule = fa_runner.attach(model, "DFA", example=x)
    expected = seeded_gradients(model, x, y)
    compiled = copy.deepcopy(model)
    assert_same(seeded_gradients(compiled, x, y), expected)
    torch.compile(compiled, backend="aot_eager", fullgraph=True)(x)
    compiled.compile(backend="aot_eager", fullgraph=True)
    assert_same(seeded_gradients(compiled, x, y), expected)
    with pytest.raises(RuntimeError, match="outside a call of the model"):
        LeNet.forward(model, x)
    with rule.paused():
        assert_same(seeded_gradients(model, x, y), backprop)
    rule.remove()
    assert "forward" not in vars(model)


def test_a_tap_after_an_in_place_function_is_kept_under_compile():
    class InPlace(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.head = nn.Linear(6, 7), nn.Linear(7, 4)

        def forward(self, x):
            return self.head(torch.relu_(self.fc(x)))

    model, (x, y) = InPlace().double(), batch(6)
    fa_runner.attach(model, "DFA", example=x)
    compiled = copy.deepcopy(model)
    compiled.compile(backend="aot_eager")
    assert_same(seeded_gradients(compiled, x, y), seeded_gradients(model, x, y))


def test_a_tap_inside_a_loop_of_another_length_raises():
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.head, self.times = nn.Linear(6, 6), nn.Linear(6, 4), 2

        def forward(self, h):
            for _ in range(self.times):
                h = self.fc(h).tanh()
            return self.head(h)

    model, x = Looping().double(), batch()[0]
    assert list(fa_runner.attach(model, "DFA", example=x).feedback) == ["fc@1:tanh", "head:input"]
    model.times = 3
    with pytest.raises(RuntimeError, match="'fc' ran 3 times in this pass and 2"):
        model(x)


def test_a_sequence_of_one_position_is_the_same_place_as_its_vector():
    class OneStep(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.gru, self.head = nn.Linear(6, 7), nn.GRU(7, 7), nn.Linear(7, 4)

        def forward(self, x):
            return self.head(self.gru(self.fc(x).tanh()[None])[0][0])

    rule = fa_runner.attach(OneStep().double(), "DFA", example=batch()[0], backprop=["gru"])
    assert list(rule.feedback) == ["gru:input", "head"]
