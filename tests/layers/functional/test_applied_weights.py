"""Weights that functions apply, or that are computed from parameters."""

import copy
import inspect

import pytest
import torch
from nets import assert_same, batch, copy_weights_to_feedback, gradients, randomised
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import fa_runner
from fa_runner import SetupError

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


class Between(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.first, self.part, self.head = nn.Linear(6, 12), part, nn.LazyLinear(4)
        self.double()(batch()[0])

    def forward(self, x):
        return self.head(self.part(self.first(x).tanh()).flatten(1).tanh())


class Applying(nn.Module):
    """`linear_map(h, weight(self)) + shift(self)`"""

    def __init__(self, shape, linear_map, weight=lambda m: m.w, shift=lambda m: 0):
        super().__init__()
        self.w, self.gain = nn.Parameter(torch.randn(shape) / 3), nn.Parameter(torch.rand(1) + 1)
        self.register_buffer("mask", torch.rand(shape) > 0.3)
        self.linear_map, self.weight, self.shift = linear_map, weight, shift

    def forward(self, h):
        return self.linear_map(h, self.weight(self)) + self.shift(self)


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def rows(h):
    return h.view(-1, 3, 4)


def image(h):
    return h.view(-1, 2, 2, 3)


ONES = torch.ones(5, dtype=torch.float64)
MAPS = {
    "F.linear": ((5, 12), F.linear),
    "F.linear, by keyword": ((5, 12), lambda h, w: F.linear(weight=w, input=h)),
    "x @ w": ((12, 5), lambda h, w: h @ w),
    "x @ w.T": ((12, 12), lambda h, w: h @ w.T),
    "F.linear(x, w.t())": ((12, 5), lambda h, w: F.linear(h, w.t())),
    "w @ x": ((5, 3), lambda h, w: w @ rows(h)),
    "mm": ((5, 12), lambda h, w: torch.mm(w, h.T).T),
    "addmm": ((12, 5), lambda h, w: torch.addmm(ONES, h, w)),
    "vector": ((4,), lambda h, w: rows(h) @ w),
    "einsum": ((3, 4, 2), lambda h, w: torch.einsum("ngi,gio->ngo", rows(h), w)),
    "tensordot": ((3, 4, 2), lambda h, w: torch.tensordot(rows(h), w, ([1, 2], [0, 1]))),
    "bmm": ((3, 4, 2), lambda h, w: rows(h).transpose(0, 1).bmm(w).transpose(0, 1)),
    "conv1d": ((2, 3, 3), lambda h, w: F.conv1d(rows(h), w, padding="same")),
    "conv2d": ((4, 1, 2, 2), lambda h, w: F.conv2d(image(h), w, None, 2, [1, 1], 1, 2)),
    "conv_transpose2d": ((2, 3, 2, 2), lambda h, w: F.conv_transpose2d(image(h), w, None, 2, 0, 1)),
}
WEIGHTS = {
    "masked": lambda m: m.w * m.mask,
    "noisy": lambda m: m.w + 0.1 * torch.randn_like(m.w),
    "standardised": lambda m: m.gain * (m.w - m.w.mean()) / m.w.std(),
    "binary": lambda m: Sign.apply(m.w),
    "sliced": lambda m: m.w[:3],
    "multiplied": lambda m: (m.w @ m.w.T) @ m.w,
}


def assert_fa_follows_its_formula(model, key):
    x, y = batch()
    oracle = copy.deepcopy(model)
    rule = fa_runner.attach(model, "FA", example=x)
    assert list(rule.feedback) == ["first", key, "head"]
    for name in ("first", "head"):
        rule.feedback[name].copy_(model.get_submodule(name).weight.detach())
    matrix, plain = rule.feedback[key], oracle.part.linear_map

    def aligned(h, weight):
        assert matrix.shape == weight.shape
        return plain(h.detach(), weight) + plain(h, matrix) - plain(h.detach(), matrix)

    oracle.part.linear_map = aligned
    found = []
    for network in (model, oracle):
        torch.manual_seed(1)
        found.append(gradients(network, None, x, y))
    assert_same(*found)


@pytest.mark.parametrize("name", MAPS)
def test_a_function_sends_delta_through_feedback_of_the_parameters_shape(name):
    assert_fa_follows_its_formula(Between(Applying(*MAPS[name], shift=lambda m: m.gain)), "part.w")


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_computed_weight_has_feedback_of_the_applied_shape(name):
    model = Between(Applying((5, 12), F.linear, WEIGHTS[name]))
    assert_fa_follows_its_formula(model, "part" if name == "standardised" else "part.w")


class Doubling(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight, self.bias)


class Clipping(nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(-0.5, 0.5))


WRAPPED = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "old weight norm": nn.utils.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "doubling": lambda _: Doubling(12, 5),
    "clipping": lambda _: Clipping(12, 5),
}


def applied(layer):
    return layer.weight.detach() * (2 if isinstance(layer, Doubling) else 1)


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_layer_keeps_its_name_and_is_backprop_with_the_applied_weight(name):
    model, (x, y) = Between(WRAPPED[name](nn.Linear(12, 5))), batch()
    before = copy.deepcopy(model.state_dict())
    rule = fa_runner.attach(model, "FA", example=x)
    assert_same(model.state_dict(), before, 0)
    assert list(rule.feedback) == ["first", "part", "head"]
    model.eval()  # spectral norm stands still
    with rule.paused():
        backprop = gradients(model, None, x, y)
    rule.feedback["head"].copy_(model.head.weight.detach())
    assert not torch.allclose(
        gradients(model, rule, x, y)["first.weight"], backprop["first.weight"]
    )
    rule.feedback["part"].copy_(applied(model.part))
    assert_same(gradients(model, rule, x, y), backprop)
    rule.remove()
    assert not any("forward" in vars(module) for module in model.modules())


def test_sign_symmetry_and_angles_follow_the_weight_of_the_present_pass():
    model, (x, y) = Between(parametrizations.weight_norm(nn.Linear(12, 5))), batch()
    rule = fa_runner.attach(model, "uSF", example=x)
    for training in (True, False):
        model.train(training).part.parametrizations.weight.original0.data.neg_()
        gradients(model, rule, x, y)
        assert_same(rule.feedback["part"].sign(), model.part.weight.sign())
    found = gradients(model, rule, x, y)
    with rule.paused():
        true = gradients(model, None, x, y)
    names = [name for name in found if "original" in name]
    pairs = {
        "gradient": [torch.cat([g[n].flatten() for n in names]) for g in (found, true)],
        "weight": [rule.feedback["part"].flatten(), model.part.weight.flatten()],
    }
    angles = fa_runner.alignment(rule, F.cross_entropy, x, y)["part"]
    for kind, pair in pairs.items():
        assert angles[kind] == pytest.approx(F.cosine_similarity(*pair, 0).acos().rad2deg().item())


def test_the_mirror_learns_the_applied_weight():
    model, (x, y) = Between(Doubling(12, 5)), batch()
    options = {"mirror_rate": 1, "mirror_decay": 1, "mirror_samples": 20000}
    rule = fa_runner.attach(model, "WM", example=x, **options)
    gradients(model, rule, x, y)
    assert_same(rule.feedback["part"], applied(model.part), 0.04)


class Spelled(nn.Module):
    """One network with a shared layer, whose weights are applied in either way."""

    def __init__(self, functional):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.functional = functional

    def forward(self, x):
        for index, layer in enumerate((self.a, self.b, self.b, self.c)):
            x = x.tanh() if index else x
            x = F.linear(x, layer.weight, layer.bias) if index in self.functional else layer(x)
        return x


@pytest.mark.parametrize("functional", [{0, 1, 2, 3}, {1}])
@pytest.mark.parametrize(
    ("mode", "options"),
    [("FA", {"bias_fraction_bits": 9}), ("KP", {}), ("WM", {}), ("DFA", {"error_at": "features"})],
)
def test_rules_angles_and_kfac_do_not_depend_on_how_a_layer_is_called(mode, options, functional):
    found, (x, y) = [], batch()
    for spelling in (set(), functional):
        torch.manual_seed(0)
        model = Spelled(spelling).double()
        rule = fa_runner.attach(model, mode, example=x, **options)
        for seed, matrix in enumerate(rule.feedback.values()):
            matrix.normal_(generator=torch.Generator().manual_seed(seed))
        kfac = fa_runner.KFAC(rule)
        plain = gradients(model, rule, x, y)
        kfac.step()
        angles = fa_runner.alignment(rule, F.cross_entropy, x, y)
        steps = [p.grad for p in model.parameters()]
        found.append((plain, steps, {name: it["gradient"] for name, it in angles.items()}))
    assert_same(*found)


def test_kfac_is_diagonal_for_a_computed_weight_and_loads_a_state_that_was_diagonal():
    model, (x, y) = Between(Doubling(12, 5)), batch()
    structure = fa_runner.KFAC(fa_runner.attach(model, "FA", example=x)).structure
    assert structure["part.weight"] == structure["part.bias"] == "diagonal"
    states = []
    for backprop in (["b"], []):
        model = Spelled({1, 2}).double()
        kfac = fa_runner.KFAC(rule := fa_runner.attach(model, "BP", example=x, backprop=backprop))
        assert ("b" in kfac.structure) == (not backprop)
        for state in states:
            kfac.load_state_dict(state)
        gradients(model, rule, x, y)
        kfac.step()
        states.append(kfac.state_dict())
        assert kfac.structure["b.weight"] == "diagonal"


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.chosen = nn.Parameter(torch.randn(3, 12, 12) / 3), [0, 1]

    def forward(self, h):
        return sum(h @ self.w[index] for index in self.chosen)


def test_each_slice_of_a_parameter_has_its_feedback_and_a_new_one_raises():
    model, (x, y) = Between(Experts()), batch()
    rule = fa_runner.attach(model, "FA", example=x)
    rule.feedback["head"].copy_(model.head.weight.detach())
    rule.feedback["part.w.1"].copy_(model.part.w[1].detach())
    model.part.chosen = [1]
    with rule.paused():
        backprop = gradients(model, None, x, y)
    assert_same(gradients(model, rule, x, y), backprop)
    model.part.chosen = [0, 2]
    with pytest.raises(RuntimeError, match=r"part\.w in a way that the example did not"):
        model(x)


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.u, self.w = nn.Parameter(torch.randn(4, 5)), nn.Parameter(torch.randn(5, 5))

    def forward(self, h):
        state = torch.zeros(len(h), 5, dtype=h.dtype)
        for step in rows(h).unbind(1):
            state = torch.tanh(step @ self.u + state @ self.w)
        return state


class Recurring(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, h):
        h = rows(h)
        return self.body(*[h] * (3 if isinstance(self.body, nn.MultiheadAttention) else 1))[0]


class OwnGRU(nn.GRU):
    def forward(self, x):
        return super().forward(x.flip(1))


class OwnAttention(nn.MultiheadAttention):
    def forward(self, query, key, value):
        return super().forward(2 * query, key, value, need_weights=False)


def normed(module, name):
    return parametrizations.weight_norm(module, name)


@pytest.mark.parametrize(
    "part",
    [
        HandWritten,
        lambda: Recurring(normed(nn.GRU(4, 5, batch_first=True), "weight_hh_l0")),
        lambda: Recurring(normed(nn.MultiheadAttention(4, 2, batch_first=True), "in_proj_weight")),
        lambda: Recurring(OwnGRU(4, 5, batch_first=True)),
        lambda: Recurring(OwnAttention(4, 2, batch_first=True)),
    ],
)
def test_weights_in_loops_and_fused_modules_are_reached(part):
    model, (x, y) = randomised(Between(part())), batch()
    backprop = gradients(model, None, x, y)
    rule = fa_runner.attach(model, "FA", example=x)
    assert len(rule.feedback) == 4
    for key, matrix in rule.feedback.items():
        assert (
            not torch.allclose(gradients(model, rule, x, y)["first.bias"], backprop["first.bias"])
            or key == "first"
        )
        owner, _, name = key.rpartition(".")
        weight = getattr(model.get_submodule(owner), name)
        matrix.copy_(getattr(weight, "weight", weight).detach())
    assert_same(gradients(model, rule, x, y), backprop)


class Checkpointed(nn.Sequential):
    def forward(self, h):
        return checkpoint(self[0], h, use_reentrant=False)


def test_copies_checkpoints_compilers_and_tangents_leave_the_result_alone():
    model, (x, y) = Between(nn.Sequential(Doubling(12, 5))), batch()
    saving, plain = copy.deepcopy(model), copy.deepcopy(model)
    saving.part.__class__ = Checkpointed
    expected = gradients(model, fa_runner.attach(model, "FA", example=x), x, y)
    assert list(inspect.signature(model.part[0].forward).parameters) == ["x"]
    assert_same(gradients(saving, fa_runner.attach(saving, "FA", example=x), x, y), expected)
    assert_same(gradients(copy.deepcopy(model), None, x, y), expected)
    model.compile(backend="eager")
    assert_same(gradients(model, None, x, y), expected)
    rule, tangents = fa_runner.attach(twin := copy.deepcopy(plain), "FA", example=x), []
    for network in (twin, plain):
        with rule.paused(), forward_ad.dual_level():
            tangents.append(forward_ad.unpack_dual(network(forward_ad.make_dual(x, x))).tangent)
    assert_same(*tangents)


def test_a_weight_that_a_function_and_a_module_share_has_one_feedback():
    class Tied(Spelled):
        def forward(self, x):
            return self.c(self.a(F.linear(self.a(x).tanh(), self.a.weight.t()).tanh()))

    model, (x, y) = Tied(set()).double(), batch()
    backprop = gradients(model, None, x, y)
    rule = fa_runner.attach(model, "FA", example=x)
    assert list(rule.feedback) == ["a", "c", "b"]
    copy_weights_to_feedback(model, rule)
    assert_same(gradients(model, rule, x, y), backprop)
    with pytest.raises(SetupError, match=r"K-FAC cannot factor 'a\.weight'"):
        fa_runner.KFAC(rule)


@pytest.mark.parametrize("mode", ["BP", "shallow"])
@pytest.mark.parametrize("part", [lambda: Doubling(12, 5), lambda: Recurring(nn.GRU(4, 5))])
def test_rules_without_feedback_leave_these_layers_their_own_kernels(part, mode, monkeypatch):
    model, (x, y) = Between(part()), batch()
    backprop = gradients(model, None, x, y)
    rule = fa_runner.attach(model, mode, example=x)
    for layer in rule.plan.layers[1:-1]:
        monkeypatch.setattr(layer.module, "forward", None)
    found = gradients(model, rule, x, y)
    assert_same(found, {name: backprop[name] for name in found})
    assert len(found) == (2 if mode == "shallow" else len(backprop))


def test_the_error_at_the_features_of_bare_parameters():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.ParameterList(torch.randn(shape) for shape in ((6, 8), (8, 7), (7, 4)))
            self.b = nn.ParameterList(torch.randn(size) for size in (8, 7, 4))

        def forward(self, x):
            for index, (w, b) in enumerate(zip(self.w, self.b, strict=True)):
                x = (x.tanh() if index else x) @ w + b
            return x

    model, (x, y) = Bare().double(), batch()
    rule = fa_runner.attach(model, "DFA", example=x, error_at="features", inner="FA")
    error = (model(x).softmax(1) - F.one_hot(y, 4)) / 5
    slope = 1 - (x @ model.w[0] + model.b[0]).tanh() ** 2
    delta = error @ model.w[2].T @ rule.feedback["w.0:tanh"] * slope
    assert_same(gradients(model, rule, x, y)["w.0"], x.T @ delta)
