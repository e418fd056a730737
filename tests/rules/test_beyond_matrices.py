"""local, predsim, NDFA, FDFA and PEPITA against their equations, written out with no autograd."""

import copy

import pytest
import torch
from architectures import Case
from nets import MODES, WHOLE_PASS, assert_same, awake, batch, convnet, gradients, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import SetupError, models
from fa_runner.rules.feedback import Feedback

WITH_HEADS = ["NDFA", "local", "predsim"]
NEW = [*WITH_HEADS, "FDFA", "PEPITA"]
NETS = {"dense": (mlp, (6,), ("1", "3")), "conv": (convnet, (2, 8, 8), ("1", "4"))}
both_nets = pytest.mark.parametrize("net", NETS)


def layer_gradient(layer, delta, inputs):
    if isinstance(layer, nn.Linear):
        return delta.T @ inputs, delta.sum(0)
    patches = F.unfold(inputs, 3, padding=1)
    products = torch.einsum("nop,nip->oi", delta.flatten(2), patches)
    return products.view_as(layer.weight), delta.sum((0, 2, 3))


def blocks(model, x, taps):
    """Each hidden layer with its input and its h."""
    return [
        (model[int(tap) - 1], model[: int(tap) - 1](x), model[: int(tap) + 1](x)) for tap in taps
    ]


def assert_layer_has(layer, delta, inputs):
    assert_same((layer.weight.grad, layer.bias.grad), layer_gradient(layer, delta, inputs))


def pooled(h):
    """To 2×2, and the map's transpose."""
    if h.ndim == 2:
        return h, lambda signal: signal
    size = h.shape[-1] // 2

    def spread(signal):
        maps = signal.view(len(h), -1, 2, 2)
        return maps.repeat_interleave(size, 2).repeat_interleave(size, 3) / size**2

    return F.avg_pool2d(h, size).flatten(1), spread


def ce_error(logits, y):
    return (logits.softmax(1) - F.one_hot(y, 4)) / len(y)


def unit(rows):
    centred = rows - rows.mean(1, keepdim=True)
    return centred / centred.norm(dim=1, keepdim=True), centred.norm(dim=1, keepdim=True)


def sim_gradients(h, g, y):
    """Of the mean of (S(g(h)) − S(t))², at h and at g's weight."""
    mapped = h @ g.T if h.ndim == 2 else F.conv2d(h, g, padding=1)
    features = mapped if h.ndim == 2 else mapped.std((2, 3))
    (u, length), (t, _) = unit(features), unit(F.one_hot(y, 4).double())
    du = 4 * (u @ u.T - t @ t.T) @ u / len(y) ** 2
    d = (du - u * (du * u).sum(1, keepdim=True)) / length
    d = d - d.mean(1, keepdim=True)
    if h.ndim == 2:
        return d @ g, d.T @ h
    centred = mapped - mapped.mean((2, 3), keepdim=True)
    d = (d / features)[..., None, None] * centred / (mapped[0, 0].numel() - 1)
    weight = torch.einsum("nop,nip->oi", d.flatten(2), F.unfold(h, 3, padding=1)).view_as(g)
    return F.conv_transpose2d(d, g, padding=1), weight


@both_nets
@pytest.mark.parametrize("mode", WITH_HEADS)
@pytest.mark.parametrize("size", [3, 12])  # fewer and more rows than features
def test_rules_with_heads_follow_their_formulas(net, mode, size):
    build, shape, taps = NETS[net]
    model, (x, y) = build(), batch(*shape, size=size)
    rule = awake(fa_runner.attach(model, mode, example=x, head_inputs=20))
    found, own = gradients(model, rule, x, y), rule.parameters()
    with torch.no_grad():
        e = ce_error(model(x), y)
        assert_same(found[f"{len(model) - 1}.weight"], e.T @ model[:-1](x))
        for layer, inputs, h in blocks(model, x, taps):
            (rows, spread), first, second = pooled(h), next(own), next(own)
            if mode == "NDFA":
                inner = (rows @ first.T).relu()
                local = ce_error(inner @ second.T, y)
                signal = spread((e @ second * (inner > 0)) @ first)
                assert_same(first.grad, (local @ second * (inner > 0)).T @ rows)
                assert_same(second.grad, local.T @ inner)
            else:
                local = ce_error(rows @ first.T + second, y) * (1 if mode == "local" else 0.01)
                signal = spread(local @ first)
                assert_same((first.grad, second.grad), (local.T @ rows, local.sum(0)))
            if mode == "predsim":
                at_h, at_weight = sim_gradients(h, third := next(own), y)
                signal = signal + 0.99 * at_h
                assert_same(third.grad, 0.99 * at_weight)
            assert_layer_has(layer, signal * (1 - h**2), inputs)


@pytest.fixture
def noise(monkeypatch):
    drawn, normal = {}, Feedback.normal

    def recording(link, *args):
        drawn[link.name] = normal(link, *args)
        return drawn[link.name]

    monkeypatch.setattr(Feedback, "normal", recording)
    return drawn


@both_nets
def test_fdfa_follows_its_formula_and_steps_its_feedback_as_adam_does(net, noise):
    build, shape, taps = NETS[net]
    model, (x, y) = build(), batch(*shape)
    rule = fa_runner.attach(model, "FDFA", example=x, feedback_lr=0.1)
    matrices = [torch.zeros_like(rule.feedback[tap]) for tap in taps]
    adam = torch.optim.Adam(matrices, 0.1)

    @torch.no_grad()
    def shifted(amount):
        h = x
        for name, module in model.named_children():
            h = module(h) + amount * noise.get(name, 0)
        return h

    for _ in range(3):
        gradients(model, rule, x, y)
        with torch.no_grad():
            e, d = ce_error(model(x), y), (shifted(1e-6) - shifted(-1e-6)) / 2e-6
            for tap, matrix, (layer, a, h) in zip(
                taps, matrices, blocks(model, x, taps), strict=True
            ):
                delta = (e @ matrix.flatten(1)).view_as(h) * (1 - h**2)
                assert_same(layer.weight.grad, layer_gradient(layer, delta, a)[0], 1e-6)
                matrix.grad = matrix - (d.T @ noise[tap].flatten(1)).view_as(matrix) / 5
        adam.step()
        assert_same([rule.feedback[tap] for tap in taps], matrices, 1e-5)


def test_fdfas_feedback_tends_to_the_mean_jacobian():
    model, (x, y) = mlp(), batch(size=2000)
    rule = fa_runner.attach(model, "FDFA", example=x, feedback_lr=4e-3)
    for _ in range(150):
        rule.backward(F.cross_entropy, x, y)
    with torch.no_grad():
        slope = (1 - model[:4](x) ** 2).mean(0)
        jacobians = {"3": model[4].weight, "1": model[4].weight * slope @ model[2].weight}
    for tap, jacobian in jacobians.items():
        assert (rule.feedback[tap] - jacobian).norm() < 0.08 * jacobian.norm()


@both_nets
def test_pepita_follows_its_formula(net):
    build, shape, taps = NETS[net]
    model, (x, y) = build(), batch(*shape)
    rule = fa_runner.attach(model, "PEPITA", example=x)
    gradients(model, rule, x, y)
    matrix, bound = rule.feedback["input"], 0.05 * (6 / x[0].numel()) ** 0.5
    assert matrix.shape == (4, *shape)
    assert 0.8 * bound < matrix.abs().max() <= bound
    with torch.no_grad():
        moved = x + (5 * ce_error(model(x), y) @ matrix.flatten(1)).view_as(x)
        for (layer, _, h), (_, a, later) in zip(
            *(blocks(model, v, taps) for v in (x, moved)), strict=True
        ):
            assert_layer_has(layer, (h - later) / 5, a)
        assert_layer_has(model[-1], ce_error(model(moved), y), model[:-1](moved).flatten(1))


def test_pepita_reads_h_after_dropout_with_one_mask_for_both_passes():
    model, (x, y) = mlp(nn.Dropout()), batch()
    rule = fa_runner.attach(model, "PEPITA", example=x)

    def masked(part, inputs):
        torch.manual_seed(3)
        return part(inputs).detach()

    masked(lambda _: rule.backward(F.cross_entropy, x, y)[0], x)
    moved = x + 5 * ce_error(masked(model, x), y) @ rule.feedback["input"]
    with torch.no_grad():
        delta = (masked(model[:5], x) - masked(model[:5], moved)) / 5
        assert (delta == 0).any()
        assert_layer_has(model[2], delta, model[:2](moved))


def test_pepita_goes_through_pooling_that_comes_before_the_activation():
    model = models.cnn((2, 8, 8), 4, channels=[3], hidden=[]).double()
    x, y = batch(2, 8, 8)
    rule = fa_runner.attach(model, "PEPITA", example=x)
    assert "norm1.weight" not in gradients(model, rule, x, y)
    front = nn.Sequential(*list(model)[:4])
    with torch.no_grad():
        moved = x + (5 * ce_error(model(x), y) @ rule.feedback["input"].flatten(1)).view_as(x)
        where = F.max_pool2d(model.conv1(moved), 2, return_indices=True)[1]
        delta = F.max_unpool2d((front(x) - front(moved)) / 5, where, 2)
        assert_layer_has(model.conv1, delta, moved)


@pytest.mark.parametrize("mode", NEW)
def test_given_the_error_no_later_weight_reaches_a_hidden_layer(mode):
    (x, y), error = batch(), torch.randn(5, 4, dtype=torch.float64)
    first, second = mlp(), mlp()
    second[0].load_state_dict(first[0].state_dict())
    found = []
    for model in (first, second):
        rule = awake(fa_runner.attach(model, mode, example=x, head_loss=F.cross_entropy))
        rule.loss_scale = 1
        found.append(gradients(model, rule, x, y, lambda output, _: (output * error).sum()))
    assert found[0]["0.weight"].abs().min() > 0
    assert torch.equal(found[0]["0.weight"], found[1]["0.weight"])


@pytest.mark.parametrize("mode", NEW)
@pytest.mark.parametrize("name", ["resnet18", "vit", "encoder, time first", "gpt2", "nn.LSTM"])
def test_unedited_models_train_and_no_weight_is_read_in_the_backward_pass(mode, name):
    if name == "resnet18" and mode == "predsim":
        name = "our resnet"  # whose heads are quicker
    case = Case(name)
    if (mode, name) == ("PEPITA", "gpt2"):
        with pytest.raises(SetupError, match="no meaning for tokens"):
            case.attach(mode)
        return
    rule, backward = awake(case.attach(mode)), torch.autograd.backward

    def poisoned(*args, **kwargs):
        for layer in rule.plan.layers:
            layer.weight.data.fill_(torch.nan)
        backward(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autograd, "backward", poisoned)
        rule.backward(case.loss, case.x, case.y)
    assert all(p.grad.isfinite().all() for p in case.model.parameters() if p.requires_grad)
    assert all(layer.weight.grad.any() for layer in rule.plan.layers)
    assert not any("backprop" in wire.signal for wire in rule.wiring)


@pytest.mark.parametrize("per_position", [False, True])
def test_a_head_reads_a_sequence_at_each_position(per_position):
    last = [nn.Linear(8, 4)] if per_position else [nn.Flatten(), nn.Linear(24, 4)]
    model, (x, y) = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *last).double(), batch(3, 6)
    labels = torch.randint(4, (5, 3)) if per_position else y[:, None].expand(5, 3)
    rule = awake(fa_runner.attach(model, "local", example=x))
    if per_position:
        rule.backward(lambda output, y: F.cross_entropy(output.mT, y), x, labels)
    else:
        rule.backward(F.cross_entropy, x, y)
    weight, bias = rule.parameters()
    with torch.no_grad():
        h = model[:2](x).flatten(0, 1)
        delta = ce_error(h @ weight.T + bias, labels.flatten()) @ weight * (1 - h**2)
        assert_layer_has(model[0], delta, x.flatten(0, 1))


@pytest.mark.parametrize("given_by", ["backward", "head_loss", "the error"])
def test_which_loss_a_head_has(given_by):
    model, x, y = mlp(), batch()[0], torch.rand(5, 4, dtype=torch.float64)
    bce = F.binary_cross_entropy_with_logits
    options = {"head_loss": bce} if given_by == "head_loss" else {}
    rule = fa_runner.attach(model, "local", example=x, **options)
    rule.backward(bce, x, y) if given_by == "backward" else gradients(model, rule, x, y, bce)
    assert_same(list(rule.parameters())[1].grad, (0.5 - y).sum(0) / 20)


@pytest.mark.parametrize("mode", ["local", "predsim"])
def test_updating_in_the_forward_pass_gives_the_same_gradients(mode):
    model, (x, y) = convnet(), batch(2, 8, 8)
    twin = copy.deepcopy(model)
    late = awake(fa_runner.attach(twin, mode, example=x))
    early = awake(fa_runner.attach(model, mode, example=x, update_in_forward=True))
    expected = gradients(twin, late, x, y)
    early.set_targets(y)
    output = model(x)
    assert_same(model[3].weight.grad, expected["3.weight"], 0)
    assert_same(*([p.grad for p in rule.parameters()] for rule in (early, late)), 0)
    F.cross_entropy(output, y).backward()
    assert_same({name: p.grad for name, p in model.named_parameters()}, expected, 0)


@pytest.mark.parametrize("mode", ["local", "NDFA"])
def test_a_fixed_head_is_random_saved_and_not_trained(mode):
    model, (x, y) = mlp(), batch()
    keys = set(model.state_dict())
    rule = fa_runner.attach(model, mode, example=x, fixed_head=True)
    assert gradients(model, rule, x, y)["0.weight"].all()
    assert (list(rule.parameters()), set(model.state_dict())) == ([], keys)
    assert rule.state_dict()["head at 1/1.weight"].all()


@pytest.mark.parametrize("mode", NEW)
def test_bf16_with_a_normalisation_after_a_tap(mode):
    model = nn.Sequential(*mlp()[:3], nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 4)).float()
    x, y = batch()
    rule = awake(fa_runner.attach(model, mode, example=x.float()))
    with torch.autocast("cpu", torch.bfloat16):
        rule.backward(F.cross_entropy, x.float(), y)
    assert model[0].weight.grad.abs().sum() > 0


def test_heads_that_are_not_stepped_raise():
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "local", example=x)
    gradients(model, rule, x, y)
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match=r"rule\.parameters\(\)"):
        gradients(model, rule, x, y)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode in WHOLE_PASS])
def test_a_plain_backward_pass_names_rule_backward(mode):
    model, (x, y) = mlp(), batch()
    fa_runner.attach(model, mode, example=x).set_targets(y)
    with pytest.raises(RuntimeError, match=r"rule\.backward"):
        F.cross_entropy(model(x), y).backward()


@pytest.mark.parametrize("mode", ["NDFA", "FDFA", "PEPITA"])
@pytest.mark.parametrize("limit", [{"noise_std": 0.5}, {"error_bits": 2}])
def test_hardware_limits_reach_the_signal(mode, limit):
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model)
    exact = gradients(model, awake(fa_runner.attach(model, mode, example=x)), x, y)
    limited = gradients(twin, awake(fa_runner.attach(twin, mode, example=x, **limit)), x, y)
    assert not torch.allclose(limited["0.weight"], exact["0.weight"])


class NoTaps(fa_runner.TapRule):
    pass


class NoPass(fa_runner.PassRule):
    pass


class NoSource(fa_runner.DirectRule):
    pass


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("local", {"noise_std": 0.1}, "no feedback path that noise_std"),
        ("predsim", {"error_bits": 4}, "no feedback path that error_bits"),
        ("NDFA", {"sparsity": 0.5}, "no feedback path that sparsity"),
        ("NDFA", {"update_in_forward": True}, "needs the output's error"),
        ("predsim", {"fixed_head": True}, "no fixed_head"),
        ("FA", {"layers": {"0": "PEPITA"}}, "owns the whole pass"),
        ("FDFA", {"layers": {"0": "DFA"}}, "owns the whole pass"),
        (NoTaps, {}, "must define objective"),
        (NoPass, {}, "must define train"),
        (NoSource, {}, "must define source"),
        (type("Empty", (fa_runner.DirectRule.__base__,), {}), {}, "says nothing"),
    ],
)
def test_what_has_no_meaning_is_refused(mode, options, message):
    model = mlp()
    with pytest.raises(SetupError, match=message):
        fa_runner.attach(model, mode, example=batch()[0], **options)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_kfac_is_refused_where_no_error_reaches_the_hidden_layers():
    with pytest.raises(SetupError, match="PEPITA has no path"):
        fa_runner.KFAC(fa_runner.attach(mlp(), "PEPITA", example=batch()[0]))


def test_a_silent_sample_has_no_correlation_and_gets_no_signal_from_sim():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    nn.init.zeros_(model[0].bias)
    x, y = torch.randn(6, 4), torch.arange(6) % 3
    x[0] = 0
    signals = []

    def watch(layer, inputs, output):
        output.register_hook(signals.append)

    rule = fa_runner.attach(model, "predsim", example=x, sim_share=1.0)
    model[0].register_forward_hook(watch)
    rule.backward(F.cross_entropy, x, y)
    assert signals[0].any(1).tolist() == [False, True, True, True, True, True]
