"""PC, EP, DTP, FF, CwComp, SoftHebb, NP and MeZO, each against its equations.

`Net` spells out each block and its derivatives, so the formulas use no autograd and none of our
code, but for the names of the random streams.
"""

import copy

import pytest
import torch
from architectures import Case
from nets import assert_same, gradients
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner.streams import stream

N, CLASSES = 5, 4
pytestmark = pytest.mark.filterwarnings("ignore:.* no tap of their own")


class Net:
    """Three tanh layers and a linear one. A conv layer's pooling belongs to the block after it."""

    def __init__(self, kind):
        hidden = [nn.Linear(32, 9), nn.Linear(9, 8), nn.Linear(8, 7)]
        if kind == "conv":
            hidden = [
                nn.Conv2d(2, 5, 3, padding=1),
                nn.Conv2d(5, 4, 3, padding=1),
                nn.Linear(16, 7),
            ]
        self.layers = [*hidden, nn.Linear(7, CLASSES)]
        self.model = nn.Sequential()
        for index, layer in enumerate(self.layers):
            self.model.extend([nn.AvgPool2d(2)] * (kind == "conv" and index == 1))
            self.model.extend([nn.Flatten()] * isinstance(layer, nn.Linear))
            self.model.extend([layer, nn.Tanh()] if index < 3 else [layer])
        self.model.double()
        self.x, self.y = torch.randn(N, 2, 4, 4).double(), torch.randint(CLASSES, (N,))
        self.t = torch.eye(CLASSES).double()[self.y]

    def rows(self, index, a):
        """The layer's input as (samples, positions, inputs)."""
        if isinstance(self.layers[index], nn.Linear):
            return a.flatten(1)[:, None]
        return F.unfold(F.avg_pool2d(a, 2) if index else a, 3, padding=1).mT

    def f(self, index, a):
        layer = self.layers[index]
        z = (self.rows(index, a) @ layer.weight.flatten(1).T + layer.bias).mT.detach()
        side = round(z.shape[2] ** 0.5)
        z = z[..., 0] if isinstance(layer, nn.Linear) else z.unflatten(2, (side, side))
        return z.tanh() if index < 3 else z

    def forward(self, x=None):
        h = [self.x if x is None else x]
        for index in range(4):
            h.append(self.f(index, h[-1]))
        return h

    def delta(self, index, a, signal):
        return signal * (1 - self.f(index, a) ** 2) if index < 3 else signal

    def down(self, index, a, signal):
        """signal · ∂f/∂a"""
        delta, weight = self.delta(index, a, signal), self.layers[index].weight.detach()
        if weight.ndim == 2:
            return (delta @ weight).view(a.shape)
        pooled = F.conv_transpose2d(delta, weight, padding=1)
        return pooled.repeat_interleave(2, 2).repeat_interleave(2, 3) / 4

    def learned(self, index, a, signal, slope=True):
        """The gradients of the layer's weight and bias."""
        delta = self.delta(index, a, signal) if slope else signal
        delta = delta.reshape(len(a), delta.shape[1], -1)
        weight = torch.einsum("nop,npi->oi", delta, self.rows(index, a))
        return [weight.view(self.layers[index].weight.shape), delta.sum((0, 2))]

    def error(self, logits):
        return (logits.softmax(1) - self.t) / N

    def losses(self, logits):
        return -(self.t * logits.log_softmax(1)).sum(1)

    def attach(self, mode, **options):
        self.rule = fa_runner.attach(self.model, mode, example=self.x, **options)
        return self.rule

    def found(self):
        self.model.zero_grad()
        self.rule.backward(F.cross_entropy, self.x, self.y)
        return [[layer.weight.grad, layer.bias.grad] for layer in self.layers]

    def backprop(self):
        h, expected = self.forward(), []
        signal = self.error(h[4])
        for index in (3, 2, 1, 0):
            expected.insert(0, self.learned(index, h[index], signal))
            signal = self.down(index, h[index], signal) if index else None
        return expected

    def signals(self, s, beta):
        """∂F/∂f at each block's output, for the states s[1:4]."""
        hidden = [(self.f(index, s[index]) - s[index + 1]) / N for index in range(3)]
        return [*hidden, beta * self.error(self.f(3, s[3]))]

    def slope(self, s, tap, beta):
        """N · ∂F/∂s"""
        signals = self.signals(s, beta)
        return N * (self.down(tap, s[tap], signals[tap]) - signals[tap - 1])

    def of_energy(self, s, beta):
        return [self.learned(i, s[i], signal) for i, signal in enumerate(self.signals(s, beta))]


@pytest.fixture(params=["dense", "conv"])
def net(request):
    return Net(request.param)


def first_stream():
    return stream(0, "draw", "generator", 1, 0)


def normal(like, generator):
    return torch.empty(like.shape, dtype=like.dtype).normal_(generator=generator)


def flat(pairs):
    return torch.cat([gradient.flatten() for pair in pairs for gradient in pair])


def test_pc_follows_its_equations(net):
    rule, s, v = net.attach("PC", steps=6, rate=0.3, momentum=0.6), net.forward()[:4], [0] * 4
    for _ in range(6):
        v = [0, *(0.6 * v[tap] + net.slope(s, tap, 1) for tap in (1, 2, 3))]
        s = [state - 0.3 * velocity for state, velocity in zip(s, v, strict=True)]
    assert_same(net.found(), net.of_energy(s, 1))
    squares = sum((net.f(i, s[i]) - s[i + 1]).square().sum() for i in range(3))
    energy = squares / (2 * N) + net.losses(net.f(3, s[3])).mean()
    assert float(rule.logged["energy"]) == pytest.approx(float(energy), rel=1e-6)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_pcs_error_reaches_the_kth_block_at_step_k_as_rate_to_the_k_times_backprop(net, k):
    """Attaching refuses so few steps. The gradient is taken after the states' last move."""
    net.attach("PC", rate=0.2).plan.assignment.default.steps = k
    found, expected = net.found(), net.backprop()
    assert_same(found[3 - k], [0.2**k * gradient for gradient in expected[3 - k]])
    assert all(gradient is None for pair in found[: 3 - k] for gradient in pair)


def test_pc_runs_the_first_block_once_and_computes_no_zeros():
    net, calls = Net("dense"), []
    net.attach("PC", steps=3)
    net.found()  # whose blocks are also checked against the model
    for index, layer in enumerate(net.layers):
        layer.register_forward_hook(lambda *_, index=index: calls.append(index))
    net.found()
    # The pass that cuts the blocks, the states' start, and one call for each move of the input.
    assert [calls.count(index) - 2 for index in range(4)] == [0, 1, 2, 3]


def test_pcs_signal_survives_float32_far_from_the_output():
    layers = [module for _ in range(8) for module in (nn.Linear(6, 6), nn.Tanh())]
    model, x, y = nn.Sequential(*layers, nn.Linear(6, 4)), torch.randn(9, 6), torch.arange(9) % 4
    rule = fa_runner.attach(model, "PC", example=x, steps=8, rate=0.05)
    assert fa_runner.alignment(rule, F.cross_entropy, x, y)["0"]["gradient"] < 0.1


def test_ep_follows_its_equations(net):
    net.attach("EP", steps=3, nudge=0.3)
    sides = []
    for beta in (0.3, -0.3):
        s = net.forward()[:4]
        for tap in (3, 2, 1) * 3:
            s[tap] = s[tap] - net.slope(s, tap, beta)
        sides.append(flat(net.of_energy(s, beta)))
    assert_same(flat(net.found()), (sides[0] - sides[1]) / 0.6)


def test_ep_tends_to_backprop_as_the_square_of_its_nudge(net):
    gaps = []
    for nudge in (0.1, 0.01):
        net.attach("EP", nudge=nudge)
        gaps.append((flat(net.found()) - flat(net.backprop())).norm())
        net.rule.remove()
    assert gaps[0] / gaps[1] == pytest.approx(100, rel=0.05)


def test_dtp_follows_its_equations(net):
    rule, h, generator = net.attach("DTP", nudge=0.3, noise=0.2), net.forward(), first_stream()
    own, found = list(rule.parameters()), net.found()
    gap, misses = 0.3 * N * net.down(3, h[3], net.error(h[4])), 0
    assert_same(found[3], net.backprop()[3])
    for index in (2, 1):
        assert_same(found[index], net.learned(index, h[index], gap / N))
        v, c = own[2 * index - 2 : 2 * index]

        def rows(upper, v=v):
            if v.ndim == 2:
                return upper[:, None]
            return F.unfold(upper.repeat_interleave(2, 2).repeat_interleave(2, 3), 3, padding=1).mT

        def inverse(upper, v=v, c=c, shape=h[index].shape, rows=rows):
            return (rows(upper) @ v.flatten(1).T + c).mT.reshape(shape).tanh().detach()

        gap = inverse(h[index + 1]) - inverse(h[index + 1] - gap)
        noisy = h[index] + 0.2 * normal(h[index], generator)
        back = inverse(upper := net.f(index, noisy))
        delta = ((back - noisy) * (1 - back**2) / N).reshape(N, len(c), -1)
        assert_same(v.grad.flatten(1), torch.einsum("nop,npi->oi", delta, rows(upper)))
        assert_same(c.grad, delta.sum((0, 2)))
        misses += (back - noisy).square().sum() / (2 * N)
    assert_same(found[0], net.learned(0, h[0], gap / N))
    assert float(rule.logged["inverse_loss"]) == pytest.approx(float(misses), rel=1e-6)


def test_under_dtp_a_zero_error_moves_no_target(net):
    rule = net.attach("DTP")
    rule.backward(F.mse_loss, net.x, net.model(net.x).detach())
    assert not any(parameter.grad.any() for parameter in net.model.parameters())


def test_dtp_with_the_jacobians_as_inverses_is_backprop(net):
    h, rule = net.forward(), net.attach("DTP", nudge=0.3, fixed_inverse=True)
    assert not list(rule.parameters())
    inverses = rule.plan.assignment.default.inverses
    for index, name in enumerate(inverses, start=1):
        inverses[name].forward = lambda v, index=index: net.down(index, h[index], v)
    assert_same(flat(net.found()[:3]), 0.3 * flat(net.backprop()[:3]))


def test_dtps_differences_meet_the_hardware_limits(net):
    net.attach("DTP")
    exact, _ = copy.deepcopy(net.found()), net.rule.remove()
    net.attach("DTP", error_bits=1)
    coarse = net.found()
    assert_same(coarse[2:], exact[2:])
    assert 0.3 < F.cosine_similarity(flat(coarse[:2]), flat(exact[:2]), 0) < 0.99


@pytest.mark.parametrize("is_published", [True, False])
def test_ff_follows_its_equations(net, is_published):
    rule = net.attach("FF", **({"label": "first_inputs", "threshold": 0.1} if is_published else {}))
    head = rule.modules["classifier"].weight
    head.data.normal_()

    def unit(a):
        return a / (a.flatten(1).square().mean(1).sqrt() + 1e-8).view(-1, *[1] * (a.ndim - 1))

    def passed(labels):
        """Each layer's input, its activity, and the label as the first layer gets it."""
        shown = unit(torch.cat([labels, net.x.flatten(1)[:, CLASSES * is_published :]], 1))
        inputs, activities = [shown[:, -32:].view(net.x.shape)], []
        for index in range(3):
            h = net.f(index, inputs[-1])
            if index == 0 and not is_published:
                extra = shown[:, :CLASSES] @ rule.modules["label"].weight.detach().T
                h = (h.atanh() + extra.view(N, -1, *[1] * (h.ndim - 2))).tanh()
            activities.append(h)
            inputs.append(unit(h))
        return inputs, activities, shown[:, :CLASSES]

    offsets = torch.empty(N).double().uniform_(1, CLASSES, generator=first_stream()).long()
    wrong = torch.eye(CLASSES).double()[(net.y + offsets) % CLASSES]
    assert not (wrong * net.t).any()
    found, sides = net.found(), {-1: passed(net.t), 1: passed(wrong)}
    for index in range(3):
        expected = for_label = 0
        goodness = {sign: side[1][index].square().flatten(1) for sign, side in sides.items()}
        threshold = 0.1 if is_published else (goodness[1] + goodness[-1]).mean(1, True) / 2
        for sign, (inputs, activities, label) in sides.items():
            h = activities[index]
            logit = (goodness[sign] - threshold).sum(1).view(-1, *[1] * (h.ndim - 1))
            signal = sign * (sign * logit).sigmoid() * 2 * h / (2 * N)
            if sign < 0:
                mean = 0.9 * 0.5 + 0.1 * h.transpose(0, 1).flatten(1).mean(1)
                peers = 0.03 * 2 * (mean - mean.mean()) * 0.1 / h.numel()
                signal = signal + peers.view(-1, *[1] * (h.ndim - 2))
                assert_same(rule.state_dict()[f"head at means/{index}"], mean)
            expected += flat([net.learned(index, inputs[index], signal, slope=False)])
            for_label += signal.reshape(N, h.shape[1], -1).sum(2).T @ label
        assert_same(flat([found[index]]), expected)
        if index == 0 and not is_published:
            assert_same(rule.modules["label"].weight.grad, for_label)
    neutral, *_ = passed(torch.full_like(net.t, 1 / CLASSES))
    logits = net.f(3, neutral[3]) + neutral[2].flatten(1) @ head.detach().T
    assert_same(rule.predict(net.x), logits)
    assert_same(found[3], net.learned(3, neutral[3], net.error(logits)))
    assert_same(head.grad, net.error(logits).T @ neutral[2].flatten(1))


def test_cwcomp_follows_its_equations(net):
    rule, h, found = net.attach("CwComp"), net.forward(), net.found()
    assert not list(rule.parameters())
    for index in range(3):
        width = h[index + 1].shape[1]
        sizes = [width // CLASSES + (c < width % CLASSES) for c in range(CLASSES)]
        above = torch.stack([sample - sample.min() for sample in h[index + 1]])
        stretch = torch.tensor([[10 / max(1, sample.max() ** 2)] for sample in above]).double()
        groups = above.split(sizes, 1)
        means = torch.stack([group.flatten(1).square().mean(1) for group in groups], 1)
        error = stretch * net.error(stretch * means)
        parts = [
            2 * group * e.view(-1, *[1] * (group.ndim - 1)) / group[0].numel()
            for group, e in zip(groups, error.T, strict=True)
        ]
        assert_same(found[index], net.learned(index, h[index], torch.cat(parts, 1)))
    assert_same(found[3], net.backprop()[3])


def test_cwcomp_is_the_published_rule_on_large_rectified_activities():
    model = nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Linear(20, 4)).double()
    x, y = 30 * torch.randn(9, 6).double(), torch.arange(9) % 4
    published = F.cross_entropy(model[:2](x).square().view(9, 4, 5).mean(2), y)
    (expected,) = torch.autograd.grad(published, model[0].weight)
    rule = fa_runner.attach(model, "CwComp", example=x)
    assert_same(gradients(model, rule, x, y)["0.weight"], expected)


def test_softhebb_follows_its_equations(net):
    rule, h = net.attach("SoftHebb", sharpness=[3, 2, 1], rate=0.1), net.forward()
    expected = []
    for index, tau in enumerate([3, 2, 1]):
        x, w = net.rows(index, h[index]).flatten(0, 1), net.layers[index].weight.detach().flatten(1)
        change = torch.zeros_like(w)
        for patch in x:
            u = w @ patch
            y = (tau * u).softmax(0) * torch.where(u == u.max(), 1, -1)
            change += y[:, None] * (patch - u[:, None] * w)
        rates = 0.1 * (w.norm(dim=1, keepdim=True) - 1).abs().sqrt()
        expected.append(w + rates * change / change.abs().max())
    rule.set_epoch(0)
    assert all(gradient is None for pair in net.found() for gradient in pair)
    assert_same([layer.weight.flatten(1) for layer in net.layers[:3]], expected)
    rule.set_epoch(1)
    assert_same(net.found()[3], net.backprop()[3])
    assert_same([layer.weight.flatten(1) for layer in net.layers[:3]], expected)
    assert all(layer.weight.grad is None for layer in net.layers[:3])
    rule.remove()
    assert all(parameter.requires_grad for parameter in net.model.parameters())


def test_a_single_softhebb_unit_tends_to_the_mean_input_at_unit_length():
    model = nn.Sequential(nn.Linear(6, 1), nn.ReLU(), nn.Linear(1, 4))
    x, y = torch.randn(50, 6) + torch.arange(6.0), torch.zeros(50).long()
    rule = fa_runner.attach(model, "SoftHebb", example=x, rate=0.03)
    rule.set_epoch(0)
    model[0].weight.data *= 5  # the rate is zero at a length of 1, so it has to turn on its way
    for _ in range(1500):
        rule.backward(F.cross_entropy, x, y)
    assert_same(model[0].weight[0].detach(), F.normalize(x.mean(0), dim=0), 0.01)


def test_softhebb_needs_the_epoch_and_then_freezes_the_statistics_too():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    x, y = torch.randn(9, 6), torch.arange(9) % 4
    rule = fa_runner.attach(model, "SoftHebb", example=x, unsupervised_epochs=2)
    with pytest.raises(RuntimeError, match=r"after epoch 2. Call rule.set_epoch"):
        rule.backward(F.cross_entropy, x, y)
    for epoch in range(4):
        before = copy.deepcopy(model.state_dict())
        rule.set_epoch(epoch)
        assert (fa_runner.alignment(rule, F.cross_entropy, x, y)["0"]["gradient"] is None) == (
            epoch >= 2
        )
        assert_same(model.state_dict(), before, 0)
        rule.backward(F.cross_entropy, x, y)
        moved = {key for key, value in model.state_dict().items() if not value.equal(before[key])}
        assert moved >= {"0.weight", "1.running_mean"} if epoch < 2 else not moved
    signals = ["SoftHebb's own signal, up to epoch 2", "frozen", "true gradient, after epoch 2"]
    assert [wire.signal for wire in rule.wiring] == signals


def test_np_follows_its_equations(net):
    net.attach("NP", epsilon=0.1, samples=2)
    h, generator, signals = net.forward(), first_stream(), [0, 0, 0]
    for _ in range(2):
        noise, a = [normal(h[tap], generator) for tap in (1, 2, 3)], net.x
        for index in range(3):
            a = net.f(index, a) + 0.1 * noise[index]
        slopes = (net.losses(net.f(3, a)) - net.losses(h[4])) / 0.1 / N / 2
        for index, v in enumerate(noise):
            signals[index] += v * slopes.view(-1, *[1] * (v.ndim - 1))
    hidden = [net.learned(index, h[index], signals[index]) for index in range(3)]
    assert_same(net.found(), [*hidden, net.backprop()[3]])


@pytest.mark.parametrize("small", [0, 2**22])
def test_mezo_follows_its_equations_and_gives_every_bit_back(net, monkeypatch, small):
    monkeypatch.setattr("fa_runner.hooks.families.replaced_weights.MOST_WAITING_BYTES", small)
    before, generator, expected = copy.deepcopy(net), first_stream(), 0
    for _ in range(2):
        z, losses = [normal(p, generator) for p in net.model.parameters()], []
        for epsilon in (0.1, -0.1):
            moved = copy.deepcopy(before)
            for parameter, direction in zip(moved.model.parameters(), z, strict=True):
                parameter.data += epsilon * direction
            losses.append(moved.losses(moved.forward()[4]).mean())
        expected += flat([z]) * (losses[0] - losses[1]) / 0.2 / 2
    net.attach("MeZO", epsilon=0.1, samples=2)
    assert_same(flat(net.found()), expected)
    assert_same(net.model.state_dict(), before.model.state_dict(), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mezo_draws_the_same_numbers_on_any_number_of_threads(monkeypatch, dtype):
    monkeypatch.setattr("fa_runner.rules.mezo._LEAST_PIECE", 32)
    model = nn.Sequential(nn.Linear(13, 11), nn.Tanh(), nn.Linear(11, 7)).to(dtype)
    x = torch.randn(6, 13, dtype=dtype)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        own = copy.deepcopy(model)
        rule = fa_runner.attach(own, "MeZO", example=x, samples=2)
        found.append(gradients(own, rule, x, torch.arange(6)))
    assert_same(*found, 0)


@pytest.mark.parametrize("mode", ["NP", "MeZO"])
def test_the_mean_estimate_tends_to_backprop_on_the_same_dropout_masks(mode):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Dropout(0.4), nn.Linear(3, 2)).double()
    x, y = torch.randn(6, 3).double(), torch.arange(6) % 2
    torch.manual_seed(1)
    expected = flat([gradients(model, None, x, y).values()])
    rule = fa_runner.attach(model, mode, example=x, samples=500)
    torch.manual_seed(1)
    found = flat([gradients(model, rule, x, y).values()])
    assert (found - expected).norm() < 0.3 * expected.norm()  # √(20 weights / 500) is 0.2


@pytest.mark.parametrize("name", ["our resnet", "our vit", "gpt2", "encoder, time first"])
def test_ep_gives_backprop_on_resnets_and_transformers(name, doubles_by_default):
    case = Case(name)
    expected = case.gradients()
    assert_same(case.gradients(case.attach("EP", nudge=1e-6)), expected, 1e-5)


@pytest.mark.parametrize("name", ["our resnet", "gpt2", "encoder, time first"])
@pytest.mark.parametrize("mode", ["PC", "NP", "MeZO"])
def test_every_weight_of_a_resnet_or_transformer_gets_a_gradient(name, mode, doubles_by_default):
    case = Case(name)
    expected = case.gradients()
    found = case.gradients(case.attach(mode, **({"rate": 1e-3} if mode == "PC" else {})))
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        if mode == "PC" and gradient.ndim > 1 and "wte" not in key:  # which has two signals
            assert F.cosine_similarity(found[key].flatten() * 1e9, gradient.flatten(), 0) > 0.9
        assert found[key].any() or gradient.norm() < 1e-9


@pytest.mark.parametrize("mode", ["PC", "EP"])
def test_an_energy_rule_sends_its_errors_through_an_inner_rules_feedback(mode):
    net = Net("dense")
    with pytest.raises(fa_runner.SetupError, match="no feedback path that sparsity"):
        net.attach(mode, sparsity=0.5)
    rule = net.attach(mode, inner="FA", sparsity=0.5)
    assert rule.wiring[0].signal == f"{mode} (by FA through a block) at tap 2"
    assert all((matrix == 0).sum() == matrix.numel() // 2 for matrix in rule.feedback.values())
    assert fa_runner.alignment(rule, F.cross_entropy, net.x, net.y)["1"]["gradient"] > 45


@pytest.mark.parametrize(
    ("mode", "name", "options", "cause"),
    [
        ("PC", "our resnet", {"steps": 2}, "would never reach the first of these 4"),
        ("EP", "our resnet", {"steps": 3}, "with steps=3 these 4 would not come to rest"),
        ("DTP", "our vit", {"taps": ["patches", "blocks.0"]}, "no inverse from the shape"),
        ("FF", "our resnet", {}, "no meaning for tokens, sequences or skip connections"),
        ("FF", "nn.GRU", {}, "no meaning for tokens, sequences or skip connections"),
        ("SoftHebb", "gpt2", {}, "no meaning for tokens"),
        ("SoftHebb", "our lstm", {}, "applied once in a pass"),
        ("SoftHebb", "our resnet", {"rate": [0.1]}, "one for each of the 9 hidden layers"),
        ("MeZO", "our resnet", {"error_bits": 4}, "no feedback path that error_bits"),
        ("NP", "our resnet", {"epsilon": 0}, "epsilon must be a number above 0"),
    ],
)
def test_a_rule_says_why_it_has_no_meaning_for_a_model(mode, name, options, cause):
    with pytest.raises(fa_runner.SetupError, match=cause):
        Case(name).attach(mode, **options)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("mode=CwComp model.hidden=[8]", "a channel for each of the 10 classes"),
        ("mode=CwComp dataset=synth_regression", "tells classes apart"),
        ("mode=FF dataset=synth_regression", "tells classes apart"),
        (
            "mode=FF mode.label=first_inputs dataset=csv dataset.path=t.csv dataset.target=c",
            "would lose too much of it",
        ),
        ("mode=SoftHebb epochs=2 mode.rate=auto", "must be a number of 0 or more, or a list"),
        ("mode=SoftHebb", "epochs must be above that, not 1"),
        ("mode=PC preconditioner=kfac", "PC has no path for them"),
    ],
)
def test_fa_run_refuses_before_it_trains(fa_run, tmp_path, overrides, cause):
    rows = (f"{i / 7},{i * i % 11 / 3},{'xy'[i % 2]}\n" for i in range(40))
    (tmp_path / "t.csv").write_text("a,b,c\n" + "".join(rows))
    assert cause in fa_run.error(*overrides.split())


def test_a_users_own_rule_wins_over_ours_of_the_same_name(fa_run, tmp_path):
    (tmp_path / "conf" / "mode").mkdir(parents=True)
    (tmp_path / "conf" / "mode" / "PC.yaml").write_text("_target_: own_pc.Mine\n")
    (tmp_path / "conf" / "own_pc.py").write_text(
        "from fa_runner.rules import DFA\nclass Mine(DFA): pass\n"
    )
    outcome = fa_run("--config-dir", "conf", "mode=PC", "model.hidden=[8]")
    assert outcome.result["wiring"][0]["signal"] == "Mine at tap act1"
    assert outcome.result["config"]["lr_source"] == "borrowed"
    assert outcome.table[0]["mode"] == "own_pc.Mine"


def test_softhebbs_features_are_computed_once_and_change_no_result(fa_run, monkeypatch):
    command = ("mode=SoftHebb", "model=hebb_cnn", "model.width=2", "epochs=3", "batch_size=400")
    calls, forward = [], nn.Conv2d.forward
    monkeypatch.setattr(nn.Conv2d, "forward", lambda *args: calls.append(1) or forward(*args))
    once, in_three_epochs = fa_run(*command), len(calls)
    fa_run(*command, "epochs=6")
    assert len(calls) == 2 * in_three_epochs
    monkeypatch.setattr("fa_runner.training.frozen_features.LIMIT_BYTES", 0)
    assert_same(once.weights, fa_run(*command).weights, 1e-4)
    assert once.result["angles"]["conv1"]["gradient"] > 0
