"""The feedback's options, the hardware limits, and what is special to single rules."""

import copy
import math

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from nets import assert_same, batch, gradients, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import SetupError


def wide(mode="DFA", **options):
    model = nn.Sequential(nn.Linear(3, 4000), nn.Identity(), nn.Linear(4000, 10)).double()
    x = torch.eye(3, dtype=torch.float64)
    rule = fa_runner.attach(model, mode, example=x, **options)
    rule.loss_scale = 1  # the errors here are made up, and of no loss that could be read
    return model, rule, x


def signal(model, x, error):
    """What reached the hidden layer: its input is I, so ΔW is δᵀ."""
    model.zero_grad()
    model(x).backward(error)
    return model[0].weight.grad.T


@pytest.mark.parametrize(
    ("options", "deviation", "bound"),
    [
        ({}, (2 / 4000) ** 0.5, (6 / 4000) ** 0.5),
        ({"fan": "out"}, (2 / 10) ** 0.5, (6 / 10) ** 0.5),
        ({"distribution": "he_normal"}, (2 / 4000) ** 0.5, None),
        ({"distribution": "xavier"}, (2 / 4010) ** 0.5, (6 / 4010) ** 0.5),
        ({"distribution": "uniform", "gain": 3}, 3**0.5, 3),
        ({"distribution": nn.init.normal_}, 1, None),
        ({"distribution": lambda empty: 2 * torch.randn_like(empty)}, 2, None),
    ],
)
@pytest.mark.parametrize(("mode", "key"), [("DFA", "0"), ("FA", "2")])
def test_distributions(options, deviation, bound, mode, key):
    matrix = wide(mode, **options, taps=["0"] if mode == "DFA" else None)[1].feedback[key]
    assert matrix.std() == pytest.approx(deviation, rel=0.02)
    if bound:
        assert 0.99 * bound < matrix.abs().max() <= bound * (1 + 1e-6)
    else:
        assert matrix.abs().max() > 3 * deviation


@pytest.mark.parametrize("distribution", ["he_uniform", nn.init.normal_])
def test_only_the_seed_decides_the_feedback(distribution):
    first, again, other = (
        wide("FA", seed=s, distribution=distribution)[1].feedback["2"] for s in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert abs(F.cosine_similarity(first.flatten(), other.flatten(), 0)) < 0.03


def test_centred_targets():
    model, rule, x = wide("DRTP", center_targets=True, taps=["1"])
    rule.set_targets(torch.tensor([1, 5, -100]))
    expected = torch.full((3, 10), -0.1, dtype=torch.float64)
    expected[0, 1] = expected[1, 5] = 0.9
    expected[2] = 0  # an ignored label
    assert_same(signal(model, x, torch.ones(3, 10)), expected @ rule.feedback["1"] / 2)


def test_regression_targets():
    model, rule, x = wide("DRTP", taps=["1"])
    rule.set_targets(targets := torch.randn(3, 10, dtype=torch.float64))
    assert_same(signal(model, x, torch.ones(3, 10)), targets @ rule.feedback["1"] / 3)


@pytest.mark.parametrize(
    ("mode", "key", "scale"), [("noisyDFA", "1", 4000**-0.5), ("DFA", "1", 1), ("FA", "2", 1)]
)
def test_noise_has_the_stated_mean_and_deviation(mode, key, scale):
    model, rule, x = wide(mode, noise_mean=0.3, noise_std=0.7, taps=["1"] if key == "1" else None)
    error = torch.randn(3, 10, dtype=torch.float64) * torch.tensor([[1], [0.1], [0.01]])
    first, second = (
        (signal(model, x, error) / scale - error @ rule.feedback[key]) / error.abs().max()
        for _ in range(2)
    )
    assert_same(first.mean(1), torch.full_like(error[:, 0], 0.3), 0.035)
    assert_same(first.std(1), torch.full_like(error[:, 0], 0.7), 0.02)
    assert torch.corrcoef(torch.cat([first, second])).fill_diagonal_(0).abs().max() < 0.06


@pytest.mark.parametrize(("bits", "levels"), [(1, 2), (2, 3), (4, 15)])
def test_quantised_feedback(bits, levels):
    exact = wide("FA")[1].feedback["2"]
    model, rule, x = wide("FA", feedback_bits=bits)
    rule.feedback["2"].copy_(exact)  # a written matrix is quantised as well
    used = signal(model, x, torch.eye(3, 10, dtype=torch.float64))
    assert len(used.unique()) == levels
    if bits > 1:
        assert (used - exact[:3]).abs().max() <= exact.abs().max() / (levels - 1) + 1e-12
    else:
        assert_same(used, exact[:3].sign() * exact.abs().mean())


def test_quantised_errors():
    model, rule, x = wide(error_bits=3, taps=["1"])
    error, rounded = torch.zeros(2, 3, 10, dtype=torch.float64)
    error[0, :4], rounded[0, :4] = torch.tensor([[6, -2.9, 3.1, 0.9], [6, -2, 4, 0]])
    assert_same(signal(model, x, error), rounded @ rule.feedback["1"])
    assert not signal(model, x, error * 0).any()


@pytest.mark.parametrize("mode", ["FA", "uSF", "brSF", "WM"])
def test_sparse_feedback_keeps_its_pattern(mode):
    model, rule, x = wide(mode, sparsity=0.75)
    kept = rule.feedback["2"] != 0
    assert kept.sum() == 10000
    for _ in range(2):
        assert torch.equal(signal(model, x, torch.eye(3, 10, dtype=torch.float64)) != 0, kept[:3])


@given(bits=st.integers(0, 56), seed=st.integers(0, 99))
def test_fixed_point_bias_gradients_equal_a_sum_of_python_integers(bits, seed):
    torch.manual_seed(seed)
    model, x = nn.Sequential(nn.Conv1d(2, 3, 1)).double(), torch.randn(4, 2, 5).double()
    rule = fa_runner.attach(model, "FA", example=x, bias_fraction_bits=bits)
    for _ in range(2):
        model.zero_grad()
        model(x).backward(delta := torch.randn(4, 3, 5, dtype=torch.float64))
        sums = [sum(round(v * 2**bits) for v in delta[:, c].flatten().tolist()) for c in range(3)]
        assert rule.bias_sums["0"].tolist() == sums
        assert model[0].bias.grad.tolist() == [total / 2**bits for total in sums]


def test_fixed_point_overflow_is_an_error():
    model, _, x = wide("BP", bias_fraction_bits=62)
    with pytest.raises(FloatingPointError, match="does not fit in int64"):
        signal(model, x, torch.ones(3, 10))


@pytest.mark.parametrize(
    ("mode", "constant", "fixed"),
    [("uSF", True, True), ("frSF", False, True), ("brSF", False, False)],
)
def test_sign_symmetry(mode, constant, fixed):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x)
    magnitudes = []
    for _ in range(2):
        nn.init.normal_(model[2].weight)
        gradients(model, rule, x, y)
        assert torch.equal(rule.feedback["2"].sign(), model[2].weight.sign())
        magnitudes.append(rule.feedback["2"].abs())
    assert (len(magnitudes[0].unique()) == 1) == constant
    assert torch.equal(*magnitudes) == fixed


def test_a_part_of_the_model_that_is_called_alone_still_gets_fresh_signs():
    model, (x, _) = mlp(), batch()
    rule = fa_runner.attach(model, "uSF", example=x)
    nn.init.normal_(model[2].weight)
    model[:3](x)
    assert torch.equal(rule.feedback["2"].sign(), model[2].weight.sign())


@pytest.mark.parametrize("between", ["nothing", "clipping", "kfac"])
def test_kolen_pollack_shrinks_the_gap_by_the_decay_alone(between):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "KP", example=x)
    kfac = fa_runner.KFAC(rule) if between == "kfac" else None
    optimizer = torch.optim.AdamW([*model.parameters(), *rule.parameters()], 0.1, weight_decay=2)
    gap = model[2].weight.detach() - rule.feedback["2"]
    for _ in range(5):
        gradients(model, rule, x, y)
        if kfac:
            kfac.step()
        elif between == "clipping":
            nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        optimizer.step()
    assert_same(model[2].weight.detach() - rule.feedback["2"], gap * 0.8**5)


@pytest.mark.parametrize("layer", [nn.Linear(6, 5), nn.Conv2d(2, 4, 3, stride=2, groups=2)])
def test_the_weight_mirror_converges_to_the_weights(layer):
    model, x = (
        nn.Sequential(layer),
        torch.randn(2, *((6,) if layer.weight.ndim == 2 else (2, 7, 7))),
    )
    rule = fa_runner.attach(
        model, "WM", example=x, mirror_rate=0.1, mirror_decay=0.1, mirror_samples=4096
    )
    for _ in range(80):
        model(x)
    assert (rule.feedback["0"] - layer.weight).norm() < 0.07 * layer.weight.norm()


def test_dkp_trains_its_feedback_with_error_times_activity():
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "DKP", example=x)
    optimizer = torch.optim.SGD([*model.parameters(), *rule.parameters()], lr=1)
    for _ in range(2):  # `gradients` zeroes only the model's, which must be enough
        with torch.no_grad():
            error = (model(x).softmax(1) - F.one_hot(y, 4)) / 5
            expected = rule.feedback["1"] - error.T @ model[:2](x)
        gradients(model, rule, x, y)
        optimizer.step()
        assert_same(rule.feedback["1"], expected)


@pytest.mark.parametrize("mode", ["KP", "DKP"])
@pytest.mark.parametrize("update", ["fused", "by hand"])
def test_learned_feedback_that_is_not_stepped_raises(mode, update):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x)
    for _ in range(3):  # accumulating is no fault
        gradients(model, rule, x, y)
    if update == "fused":
        torch.optim.Adam(model.parameters(), fused=True).step()
    else:
        with torch.no_grad():
            model[0].weight -= model[0].weight.grad
    with pytest.raises(RuntimeError, match=r"rule\.parameters\(\)"):
        model(x)


@pytest.mark.parametrize(
    ("name", "loss_fn"),
    [("ce", F.cross_entropy), ("bce", F.binary_cross_entropy_with_logits), ("mse", F.mse_loss)],
)
def test_f3_projects_each_samples_previous_error(name, loss_fn):
    model, rule, x = wide("F3", loss=name, taps=["1"])
    targets = torch.eye(3, 10, dtype=torch.float64)
    rule.set_targets(targets[:2], indices=[7, 2])
    model(x[:2]).backward(earlier := torch.randn(2, 10, dtype=torch.float64))
    zero = torch.zeros(3, 10, dtype=torch.float64, requires_grad=True)
    (unseen,) = torch.autograd.grad(loss_fn(zero, targets), zero)
    rule.set_targets(targets, indices=[2, 30, 7])
    expected = torch.stack([earlier[1] * 2 / 3, unseen[1], earlier[0] * 2 / 3])
    assert_same(signal(model, x, torch.ones(3, 10)), expected @ rule.feedback["1"])


def test_updating_in_the_forward_pass_gives_the_same_gradients_and_frees_the_graph():
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model)
    expected = gradients(twin, fa_runner.attach(twin, "DRTP", example=x), x, y)
    rule = fa_runner.attach(model, "DRTP", example=x, update_in_forward=True)
    assert_same(gradients(model, rule, x, y), expected, 0)
    assert 0 < fa_runner.alignment(rule, F.cross_entropy, x, y)["0"]["gradient"] < 180
    model.zero_grad()
    rule.set_targets(y)
    model(x)
    assert_same(model[0].weight.grad, expected["0.weight"], 0)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zeroing_after_such_a_forward_pass_raises(set_to_none):
    model, (x, y) = mlp(), batch()
    fa_runner.attach(model, "DRTP", example=x, update_in_forward=True).set_targets(y)
    loss = F.cross_entropy(model(x), y)
    model.zero_grad(set_to_none)
    with pytest.raises(RuntimeError, match="erased"):
        loss.backward()


def test_missing_stale_or_misshapen_targets_raise():
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "DRTP", example=x)
    with pytest.raises(RuntimeError, match="set_targets"):
        model(x)
    gradients(model, rule, x, y)
    with pytest.raises(RuntimeError, match="set_targets"):
        model(x)
    rule.set_targets(y[:4])
    with pytest.raises(RuntimeError, match="do not fit"):
        model(x).sum().backward()
    output = model.eval()(x)  # evaluating needs none
    with pytest.raises(RuntimeError, match="set_targets"):
        output.sum().backward()


def test_f3_needs_indices():
    model, (x, y) = mlp(), batch()
    fa_runner.attach(model, "f3", example=x).set_targets(y)
    with pytest.raises(RuntimeError, match="indices"):
        model(x)


def test_shallow_is_safe_from_weight_decay():
    model, (x, y) = mlp(), batch()
    optimizer, before = torch.optim.AdamW(model.parameters()), model[0].weight.clone()
    gradients(model, None, x, y)
    fa_runner.attach(model, "shallow", example=x)
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("DFFA", {}, "Did you mean 'DFA'"),
        ("DFA", {"gian": 2}, "Did you mean 'gain'"),
        ("DFA", {"center_targets": True}, "no option 'center_targets'"),
        ("DFA", {"distribution": "he"}, "Unknown distribution"),
        ("DFA", {"gain": math.nan}, "finite"),
        ("DFA", {"sparsity": 1}, "below 1"),
        ("DFA", {"feedback_bits": 0}, "from 1 to 32"),
        ("DFA", {"noise_std": -1}, "0 or more"),
        ("DFA", {"inner": "DRTP"}, "layerwise"),
        ("DFA", {"taps": ["9"]}, "names no tensor"),
        ("DFA", {"taps": ["4"]}, "after the output layer"),
        ("DFA", {"taps": ["0:input"]}, "no layer before"),
        ("DFA", {"taps": []}, "no tap for 0, 2"),
        ("DFA", {"taps": ["1"], "layers": {"0": "FA"}}, "not a direct one"),
        ("DFA", {"output": "head"}, "names no module"),
        ("FA", {"layers": {"fc": "BP"}}, "names no part"),
    ],
)
def test_bad_options_are_named_and_leave_the_model_clean(mode, options, message):
    model = mlp()
    with pytest.raises(SetupError, match=message):
        fa_runner.attach(model, mode, example=batch()[0], **options)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def kolen_pollack(groups, steps, by_hand=0.0):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "KP", example=x)
    parts = zip((model.parameters(), rule.parameters()), groups, strict=True)
    optimizer = torch.optim.SGD([{"params": p, "weight_decay": decay} for p, decay in parts], 0.1)
    for _ in range(steps):
        gradients(model, rule, x, y)
        optimizer.step()
        for parameter in (*model.parameters(), *rule.parameters()):
            parameter.data *= 1 - by_hand


def test_kolen_pollack_needs_one_decay_for_weights_and_feedback(recwarn):
    kolen_pollack((0.01, 0.01), 12)
    assert not recwarn
    with pytest.raises(RuntimeError, match="different decays"):
        kolen_pollack((0.01, 0), 1)
    with pytest.warns(match="no decay"), pytest.raises(RuntimeError, match="no closer"):
        kolen_pollack((0, 0), 12)
    with pytest.warns(match="no decay"):
        kolen_pollack((0, 0), 12, by_hand=1e-3)


def test_a_bias_that_fixed_point_sums_cannot_reach_is_refused():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.b = nn.Parameter(torch.ones(6, 4)), nn.Parameter(torch.ones(4))

        def forward(self, x):
            return x @ self.w + self.b

    with pytest.raises(SetupError, match="cannot sum the gradient of b"):
        fa_runner.attach(Bare(), "FA", example=torch.ones(2, 6), bias_fraction_bits=8)


@pytest.mark.parametrize("mode", ["KP", "DKP"])
def test_learned_feedback_has_a_decay_under_every_optimizer(fa_run, mode):
    printed = fa_run("--cfg", "-m", f"mode={mode}", "optimizer=glob(*)").out
    decays = [config["optimizer"]["weight_decay"] for config in yaml.safe_load_all(printed)]
    assert len(decays) == 7
    assert all(decay > 0 and decay != 0.01 for decay in decays)  # which any rule has under AdamW


def test_mezo_refuses_another_rule_for_a_part_since_it_would_not_use_it():
    x = batch()[0]
    with pytest.raises(fa_runner.SetupError, match="can only freeze"):
        fa_runner.attach(mlp(), "MeZO", example=x, layers={"0": "BP"})
    fa_runner.attach(mlp(), "MeZO", example=x, layers={"0": "shallow"})
