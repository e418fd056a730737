"""What every rule in conf/mode/ must do. The formulas here use no autograd and none of our code."""

import copy
import pickle

import pytest
import torch
from nets import (
    ALL_MODES,
    ENERGIES,
    MATRIX_MODES,
    MODES,
    WHOLE_PASS,
    WITH_HEADS,
    assert_same,
    awake,
    batch,
    convnet,
    copy_weights_to_feedback,
    gradients,
    mlp,
    usable,
)
from torch import nn
from torch.nn import functional as F

import fa_runner

LAYERWISE = {"FA", "uSF", "frSF", "brSF", "KP", "WM"}
# The vector that each direct rule projects on a sample's first visit, from e, t, N and the width.
DIRECT = {
    "DFA": lambda e, t, n, width: e,
    "DKP": lambda e, t, n, width: e,
    "sDFA": lambda e, t, n, width: e.sign() / n,
    "DRTP": lambda e, t, n, width: t / n,
    "noisyDFA": lambda e, t, n, width: e / width**0.5,
    "F3": lambda e, t, n, width: (1 / 4 - t) / n,
}
QUIET = {"noise_mean": 0, "noise_std": 0}
every_mode = pytest.mark.parametrize("mode", MODES)


def reaching(mode, rule, tap, above, through, e, t, shape):
    """What reaches h. `through(matrix)` sends the δ of the layer `above` down."""
    if mode == "BP":
        return through(above[1].weight)
    if mode in LAYERWISE:
        return through(rule.feedback[above[0]])
    matrix = rule.feedback[tap].reshape(4, -1)
    return (DIRECT[mode](e, t, len(e), matrix.shape[1]) @ matrix).reshape(shape)


def test_every_mode_has_a_formula():
    """Those of the rules with heads or several passes are in the files beside this."""
    assert set(ALL_MODES) == {"BP", "shallow", *LAYERWISE, *DIRECT, *WITH_HEADS, *WHOLE_PASS}


@pytest.mark.parametrize("mode", MATRIX_MODES)
@pytest.mark.parametrize("size", [5, 1])
def test_dense_gradients_follow_the_formula(mode, size):
    model, (x, y) = mlp(), batch(size=size)
    rule = fa_runner.attach(model, mode, example=batch(size=3)[0], **QUIET)
    actual = gradients(model, rule, x, y)
    with torch.no_grad():
        h1 = torch.tanh(x @ model[0].weight.T + model[0].bias)
        h2 = torch.tanh(h1 @ model[2].weight.T + model[2].bias)
        t = torch.eye(4, dtype=torch.float64)[y]
        e = ((h2 @ model[4].weight.T + model[4].bias).softmax(1) - t) / size
        expected = {"4.weight": e.T @ h2, "4.bias": e.sum(0)}
        if mode != "shallow":
            d2 = reaching(mode, rule, "3", ("4", model[4]), e.matmul, e, t, h2.shape) * (1 - h2**2)
            d1 = reaching(mode, rule, "1", ("2", model[2]), d2.matmul, e, t, h1.shape) * (1 - h1**2)
            expected |= {"2.weight": d2.T @ h1, "2.bias": d2.sum(0)}
            expected |= {"0.weight": d1.T @ x, "0.bias": d1.sum(0)}
    assert_same(actual, expected)


@pytest.mark.parametrize("mode", [mode for mode in MATRIX_MODES if mode != "shallow"])
@pytest.mark.parametrize("position", ["activation", "input"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_conv_gradients_follow_the_formula(mode, position, layout):
    model, (x, y) = convnet().to(memory_format=layout), batch(2, 8, 8)
    taps = ("1", "4") if position == "activation" else ("3:input", "7:input")
    rule = fa_runner.attach(model, mode, example=x, tap_position=position, **QUIET)
    actual = gradients(model, rule, x, y)
    with torch.no_grad():
        h1 = model[0](x).tanh()
        p1, where1 = F.max_pool2d(h1, 2, return_indices=True)
        h2 = model[3](p1).tanh()
        p2, where2 = F.max_pool2d(h2, 2, return_indices=True)
        t = torch.eye(4, dtype=torch.float64)[y]
        e = (model[7](p2.flatten(1)).softmax(1) - t) / 5

        def delta(tap, above, through, h, pooled, where):
            before_pool = mode in DIRECT and position == "activation"
            shape = (h if before_pool else pooled).shape
            signal = reaching(mode, rule, tap, above, through, e, t, shape).reshape(shape)
            return (signal if before_pool else F.max_unpool2d(signal, where, 2)) * (1 - h**2)

        d2 = delta(taps[1], ("7", model[7]), e.matmul, h2, p2, where2)
        transposed = lambda matrix: F.conv_transpose2d(d2, matrix, padding=1)  # noqa: E731
        d1 = delta(taps[0], ("3", model[3]), transposed, h1, p1, where1)
    for name, d, inputs in (("0", d1, x), ("3", d2, p1)):
        products = torch.einsum("nop,nip->oi", d.flatten(2), F.unfold(inputs, 3, padding=1))
        assert_same(actual[f"{name}.weight"].flatten(1), products)
        assert_same(actual[f"{name}.bias"], d.sum((0, 2, 3)))


@every_mode
def test_the_model_is_unchanged_and_can_be_had_back(mode):
    model, (x, y) = mlp(), batch()
    plain, random_state = copy.deepcopy(model), torch.get_rng_state()
    visible = {"nudge": 0.02} if mode == "EP" else {}  # it differs from backprop by nudge²
    rule = fa_runner.attach(model, mode, example=x, **visible)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same(model.state_dict(), plain.state_dict(), 0)
    rule.set_targets(y, indices=range(5))
    assert torch.equal(model(x), plain(x))
    backprop = gradients(plain, None, x, y)
    with rule.paused():
        assert_same(gradients(model, None, x, y), backprop, 0)
    own = gradients(model, rule, x, y)
    assert (mode == "BP") == (
        "0.weight" in own and torch.allclose(own["0.weight"], backprop["0.weight"])
    )
    rule.remove()
    assert_same(gradients(model, None, x, y), backprop, 0)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any(p._backward_hooks for p in model.parameters())


@pytest.mark.parametrize("mode", ["FA", "KP"])
def test_feedback_equal_to_the_weights_is_backprop(mode):
    model, (x, y) = convnet(), batch(2, 8, 8)
    backprop = gradients(model, None, x, y)
    rule = fa_runner.attach(model, mode, example=x)
    copy_weights_to_feedback(model, rule)
    assert_same(gradients(model, rule, x, y), backprop)


@pytest.mark.parametrize("mode", DIRECT)
def test_given_the_error_a_direct_rule_ignores_the_weights_above(mode):
    (x, y), error = batch(), torch.randn(5, 4, dtype=torch.float64)
    first, second = mlp(), mlp()
    second[0].load_state_dict(first[0].state_dict())
    found = []
    for model in (first, second):
        rule = fa_runner.attach(model, mode, example=x, **({"loss": "ce"} if mode == "F3" else {}))
        rule.loss_scale = 1
        found.append(gradients(model, rule, x, y, lambda output, _: (output * error).sum()))
    assert found[0]["0.weight"].abs().min() > 0
    assert torch.equal(found[0]["0.weight"], found[1]["0.weight"])


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in ("BP", *ENERGIES)])
def test_backprops_signal_is_never_computed(mode):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x)
    rule.set_targets(y, indices=range(5))
    output = model(x)  # which keeps its graph alive
    pending, products = [output.grad_fn], []
    while pending:
        node = pending.pop()
        pending += [source for source, _ in node.next_functions if source]
        products += [node] * (node.name() == "AddmmBackward0")
    assert products and all(node.next_functions[1][0] is None for node in products)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "NP"])  # which draws by row
def test_repeating_a_batch_changes_nothing(mode):
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model)
    once = gradients(model, awake(fa_runner.attach(model, mode, example=x, **QUIET)), x, y)
    rule = awake(fa_runner.attach(twin, mode, example=x, **QUIET))
    assert_same(gradients(twin, rule, x.repeat(3, 1), y.repeat(3)), once)


@every_mode
def test_a_factor_on_the_loss_scales_every_gradient(mode):
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model)
    rule, scaled = (awake(fa_runner.attach(net, mode, example=x)) for net in (model, twin))
    for _ in range(2):  # F3 shows a fault only on the second visit
        plain = gradients(model, rule, x, y)
        larger = gradients(twin, scaled, x, y, lambda out, t: 8 * F.cross_entropy(out, t))
        assert_same(larger, {name: 8 * gradient for name, gradient in plain.items()})


@every_mode
def test_backward_is_one_training_pass(mode):
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model)
    expected = gradients(twin, awake(fa_runner.attach(twin, mode, example=x)), x, y)
    rule = awake(fa_runner.attach(model, mode, example=x))
    output, loss = rule.backward(F.cross_entropy, x, y, indices=range(5))
    assert_same({n: p.grad for n, p in model.named_parameters() if p.grad is not None}, expected, 0)
    with torch.no_grad():
        slack = 0.02 * (mode == "MeZO")  # which makes no pass at the weights themselves
        assert_same((output, loss), (model(x), F.cross_entropy(model(x), y)), slack)


@every_mode
def test_evaluating_changes_no_state(mode):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x, **usable(mode, noise_std=0.1))
    gradients(model, rule, x, y)
    torch.optim.SGD([*model.parameters(), *rule.parameters()], 1).step()
    before = copy.deepcopy(rule.state_dict())
    rule.set_targets(y, indices=range(5))
    model.eval()(x)
    with torch.no_grad():
        model.train()(x)
    assert_same(rule.state_dict(), before, 0)
    model(x)  # the targets are still there


@every_mode
def test_a_model_may_train_in_eval_mode(mode):
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model).eval()
    rule, twin_rule = (awake(fa_runner.attach(net, mode, example=x)) for net in (model, twin))
    for _ in range(2):
        assert_same(gradients(twin, twin_rule, x, y), gradients(model, rule, x, y), 0)


def train(mode, steps=4, between=lambda *_: None, resume_at=None):
    torch.manual_seed(1)
    model, (x, y) = mlp(nn.BatchNorm1d(7), nn.Dropout(0.3)), batch()
    rule = fa_runner.attach(model, mode, example=x, **usable(mode, noise_std=0.1))
    for step in range(steps):
        if step == resume_at:
            state = pickle.loads(pickle.dumps(rule.state_dict()))
            rule.remove()
            rule = fa_runner.attach(model, mode, example=x, seed=99, **usable(mode, noise_std=0.1))
            rule.load_state_dict(state)
        optimizer = torch.optim.SGD(
            [*model.parameters(), *rule.parameters()], 0.1, weight_decay=0.1
        )
        optimizer.zero_grad()
        rule.set_targets(y, indices=range(5))
        between(rule, x, y)
        if mode in WHOLE_PASS:
            rule.backward(F.cross_entropy, x, y)
        else:
            loss = F.cross_entropy(model(x), y)
            between(rule, x, y)
            loss.backward()
        between(rule, x, y)
        optimizer.step()
    return model.state_dict(), rule.state_dict(), torch.get_rng_state()


@every_mode
def test_measuring_angles_at_any_moment_does_not_change_training(mode):
    def measure(rule, x, y):
        angles = fa_runner.alignment(rule, F.cross_entropy, x, y)
        # Their output layers learn from another pass than the plain one.
        assert (angles["6"]["gradient"] == 0) == (mode not in ("PEPITA", *ENERGIES, "MeZO"))

    assert_same(train(mode, between=measure), train(mode), 0)


@every_mode
def test_the_state_dict_holds_all_that_training_depends_on(mode):
    assert_same(train(mode, resume_at=2), train(mode), 0)


@pytest.mark.parametrize("mode", MATRIX_MODES)
@pytest.mark.parametrize("rank", [2, 3, 4, 5])
@pytest.mark.parametrize("kind", ["linear", "conv"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_bias_gradient_sums_delta_over_all_but_the_channels(mode, rank, kind, channels_last):
    shape = (3,) * (rank - 1)
    if kind == "conv" and rank > 2:
        first, axis = getattr(nn, f"Conv{rank - 2}d")(3, 3, 3, padding=1), 1
    else:
        first, axis = nn.Linear(3, 3), rank - 1
    last = nn.Linear(3 ** (rank - 1), 4)
    model = nn.Sequential(first, nn.ReLU(inplace=True), nn.Flatten(), last).double()
    x, y = batch(*shape)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    rule = fa_runner.attach(model, mode, example=x, **QUIET)
    actual = gradients(model, rule, x, y)
    with torch.no_grad():
        z, t = first(x), torch.eye(4, dtype=torch.float64)[y]
        e = (model(x).softmax(1) - t) / 5
        assert_same(actual["3.bias"], e.sum(0))
        if mode == "shallow":
            assert "0.bias" not in actual
            return
        shared = mode in DIRECT and axis != 1  # a sequence has one B for all its positions
        form = (5, *[1] * (rank - 2), 3) if shared else z.shape
        delta = reaching(mode, rule, "1", ("3", last), e.matmul, e, t, form).reshape(form) * (z > 0)
    assert_same(actual["0.bias"], delta.sum([i for i in range(rank) if i != axis]))


@every_mode
def test_bf16_autocast_gives_nearly_the_same_gradients(mode):
    model, (x, y) = convnet().float(), batch(2, 8, 8, size=32)
    twin, x = copy.deepcopy(model), x.float()
    exact = gradients(model, awake(fa_runner.attach(model, mode, example=x, **QUIET)), x, y)
    rule = awake(fa_runner.attach(twin, mode, example=x, **QUIET))
    with torch.autocast("cpu", torch.bfloat16):
        rule.backward(F.cross_entropy, x, y, range(32))
    for name, gradient in exact.items():
        assert (
            F.cosine_similarity(twin.get_parameter(name).grad.flatten(), gradient.flatten(), 0)
            > 0.95
        )


@every_mode
def test_feedback_follows_a_model_that_is_converted_later(mode):
    model, (x, y) = mlp().float(), batch()
    rule = fa_runner.attach(model, mode, example=x.float(), **usable(mode, sparsity=0.5))
    gradients(model, rule, x.float(), y)
    model.double()
    assert all(g.dtype == torch.float64 for g in gradients(model, rule, x, y).values())
    assert all(matrix.dtype == torch.float64 for matrix in rule.feedback.values())
