"""Unedited models from elsewhere, and every shape of layer."""

import copy

import pytest
import torch
from architectures import (
    STEPS,
    Case,
    CellLoop,
    Sequence,
    every_architecture,
)
from hypothesis import given
from hypothesis import strategies as st
from nets import assert_same, batch, copy_weights_to_feedback, gradients, randomised, weight_of
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import fa_runner
from fa_runner import models

pytestmark = pytest.mark.filterwarnings("ignore:.* no tap of their own")


@every_architecture
def test_fa_is_backprop_with_the_weights_as_feedback_and_not_otherwise(name):
    case = Case(name)
    backprop = case.gradients()
    rule = case.attach("FA")
    aligned = case.gradients(rule)
    (last,) = rule.plan.output_layers
    for key, parameter in case.model.named_parameters():
        if parameter.ndim > 1:
            assert backprop[key].abs().max() > 0, key
            gap = (aligned[key] - backprop[key]).norm() / backprop[key].norm()
            assert gap < 1e-9 if key == f"{last}.weight" else gap > 1e-2, key
    copy_weights_to_feedback(case.model, rule)
    scale = max(gradient.abs().max() for gradient in backprop.values())
    torch.testing.assert_close(case.gradients(rule), backprop, rtol=1e-7, atol=1e-11 * scale)


@every_architecture
@pytest.mark.parametrize("mode", ["FA", "DFA", "DRTP"])
def test_no_weight_is_read_in_the_backward_pass(name, mode):
    """Poison every weight after the forward pass: any transport would give NaN."""
    case = Case(name)
    rule = case.attach(mode)

    def poisoning(output, y):
        for layer in rule.plan.layers:
            layer.weight.data.fill_(torch.nan)
        return loss(output, y)

    loss, case.loss = case.loss, poisoning
    found = case.gradients(rule)
    assert set(found) == set(dict(case.model.named_parameters()))
    assert all(gradient.isfinite().all() for gradient in found.values())
    assert all(gradient.any() for gradient in found.values() if gradient.ndim > 1)


def test_the_poison_does_show_backprop():
    case = Case("vgg")
    output = case.model(case.x)
    case.model.classifier[6].weight.data.fill_(torch.nan)
    case.loss(output, case.y).backward()
    assert case.model.classifier[3].weight.grad.isnan().any()


@pytest.mark.parametrize(
    ("name", "taps"),
    [
        ("resnet18", ["relu", *(f"layer{i}.{j}" for i in (1, 2, 3, 4) for j in (0, 1))]),
        ("vgg", ["features.1", "features.4", "features.6", "classifier.1", "classifier.4"]),
        ("gpt2", ["transformer.drop:input", "transformer.h.0", "transformer.ln_f"]),
        ("our vit", ["blocks:input", "blocks.0", "norm"]),
        ("our lstm", ["lstm.0", "lstm.1"]),
        ("nn.LSTM", ["embed", "body"]),
    ],
)
def test_taps_are_found_at_block_outputs(name, taps):
    assert [tap.name for tap in Case(name).attach("DFA").plan.taps] == taps


def test_inside_a_block_the_default_is_fa_and_backprop_is_an_option():
    for inner, words in (("FA", "FA from block1.conv2"), ("BP", "backprop from block1.conv2")):
        case = Case("our resnet")
        rule = case.attach("DFA", inner=inner)
        signals = {wire.layer: wire.signal for wire in rule.wiring}
        assert (signals["block1.conv1"], signals["block1.conv2"]) == (words, "DFA at tap block1")
        if inner == "FA":
            by_fa = case.gradients(rule)
            for key in (key for key in rule.feedback if "conv" in key):
                rule.feedback[key].copy_(weight_of(case.model, key).detach())
            by_weights = case.gradients(rule)
            torch.manual_seed(0)
    assert_same(case.gradients(rule), by_weights)
    assert not torch.allclose(by_fa["block1.conv1.weight"], by_weights["block1.conv1.weight"])


@pytest.mark.parametrize("time_axis", [0, 1])
@pytest.mark.parametrize("length", [3, 5])  # the second equals the batch size
def test_a_sequence_tap_shares_one_matrix_across_positions(time_axis, length):
    model, (x, y) = Sequence(nn.Tanh(), 8, time_axis).double(), batch(length, 6)
    rule = fa_runner.attach(model, "DKP", example=x)
    actual = gradients(model, rule, x, y)["embed.weight"]
    with torch.no_grad():
        error, h = (model(x).softmax(1) - F.one_hot(y, 4)) / 5, model.embed(x).tanh()
    delta = (error @ rule.feedback["body"])[:, None] * (1 - h**2)
    assert_same(actual, torch.einsum("nto,nti->oi", delta, x))
    assert_same(next(rule.parameters()).grad, error.T @ h.sum(1))


@pytest.mark.parametrize("mode", ["DFA", "DRTP"])
def test_each_position_of_a_language_model_gets_its_own_signal(mode):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)).double()
    x, y = batch(3, 6)[0], torch.randint(4, (5, 3))
    rule = fa_runner.attach(model, mode, example=x[:2, :2])
    actual = gradients(model, rule, x, y, lambda out, y: F.cross_entropy(out.mT, y))["0.weight"]
    with torch.no_grad():
        source = (
            model(x).softmax(2) - F.one_hot(y, 4) if mode == "DFA" else F.one_hot(y, 4).double()
        )
        delta = source / 15 @ rule.feedback["1"] * (1 - model[:2](x) ** 2)
    assert_same(actual, torch.einsum("nto,nti->oi", delta, x))


@pytest.mark.parametrize("mode", ["FA", "DFA"])
def test_our_lstm_through_time_against_the_equations(mode):
    model, (x, y) = randomised(models.lstm(STEPS, 4, width=7)), batch(*STEPS)
    rule = fa_runner.attach(model, mode, example=x)
    actual, gates = gradients(model, rule, x, y), model.lstm[0].cell.gates
    with torch.no_grad():
        h = c = torch.zeros(5, 7, dtype=torch.float64)
        history = []
        for step in x.unbind(1):
            joined = torch.cat([step, h], 1)
            i, f, g, o = (joined @ gates.weight.T + gates.bias).chunk(4, 1)
            i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
            history.append((joined, i, f, g, o, c, c := f * c + i * g))
            h = o * c.tanh()
        error = (model.fc(h).softmax(1) - F.one_hot(y, 4)) / 5
        direct = error @ rule.feedback["lstm.0"] if mode == "DFA" else 0
        dh, dc, dw, db = error @ rule.feedback["fc"] if mode == "FA" else 0, 0, 0, 0
        for joined, i, f, g, o, before, after in reversed(history):
            dh = dh + direct
            dc = dc + dh * o * (1 - after.tanh() ** 2)
            parts = [dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g**2)]
            dgates = torch.cat([*parts, dh * after.tanh() * o * (1 - o)], 1)
            dw, db = dw + dgates.T @ joined, db + dgates.sum(0)
            dh, dc = (dgates @ rule.feedback["lstm.0.cell.gates"])[:, 6:], dc * f
    assert_same(actual["lstm.0.cell.gates.weight"], dw)
    assert_same(actual["lstm.0.cell.gates.bias"], db)


def test_a_cell_can_be_tapped_at_every_step():
    model, (x, y) = CellLoop().double(), batch(*STEPS)
    plain = copy.deepcopy(model)
    rule = fa_runner.attach(model, "DFA", example=x, taps=["cell"])
    actual = gradients(model, rule, x, y)
    signal = ((plain(x).softmax(1) - F.one_hot(y, 4)) / 5).detach() @ rule.feedback["cell"]
    state, surrogate = None, 0
    for step in x.unbind(1):
        h, c = plain.cell(step, state)
        state, surrogate = (h.detach(), c), surrogate + (h * signal).sum()
    surrogate.backward()
    assert_same(actual["cell.weight_hh"], plain.cell.weight_hh.grad)


def assert_exposed_like_native(module, *args, **kwargs):
    def run():
        module.zero_grad()
        leaves = torch.utils._pytree.tree_leaves(module(*args, **kwargs))
        outputs = [leaf for leaf in leaves if leaf is not None and leaf.is_floating_point()]
        sum(output.sin().sum() for output in outputs).backward(retain_graph=True)
        return outputs, [parameter.grad.clone() for parameter in module.parameters()]

    native = run()
    rule = fa_runner.attach(module, "FA", example=args)
    copy_weights_to_feedback(module, rule)
    assert_same(run(), native, 1e-9)


@given(data=st.data())
def test_exposed_attention_equals_pytorchs(data):
    flags = {
        k: data.draw(st.booleans()) for k in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    }
    width, batched = data.draw(st.sampled_from([8, 5])), data.draw(st.booleans())
    attention = randomised(nn.MultiheadAttention(8, 2, kdim=width, vdim=width, **flags))

    def sequence(length, features):
        shape = (3, length) if flags["batch_first"] else (length, 3)
        return torch.randn(*(shape if batched else (length,)), features, dtype=torch.float64)

    query = sequence(4, 8)
    key = query if width == 8 and data.draw(st.booleans()) else sequence(4, width)
    masks = [
        None,
        torch.ones(4, 4).triu(1).bool(),
        torch.rand(6 if batched else 2, 4, 4) * torch.arange(4) > 1,
    ]
    padding = (torch.arange(4) > 2).expand((3, 4) if batched else (4,))
    assert_exposed_like_native(
        attention,
        *(query, key, key),
        attn_mask=data.draw(st.sampled_from(masks)),
        key_padding_mask=data.draw(st.sampled_from([None, padding])),
        need_weights=data.draw(st.booleans()),
        average_attn_weights=data.draw(st.booleans()),
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@given(data=st.data())
def test_exposed_recurrence_equals_pytorchs(kind, data):
    flags = {key: data.draw(st.booleans()) for key in ("bias", "bidirectional", "batch_first")}
    options = {nn.LSTM: {"proj_size": [0, 2]}, nn.RNN: {"nonlinearity": ["tanh", "relu"]}}
    flags |= {key: data.draw(st.sampled_from(it)) for key, it in options.get(kind, {}).items()}
    depth, projected = data.draw(st.integers(1, 2)), flags.get("proj_size")
    network = randomised(kind(3, 5, depth, **flags))
    form = data.draw(st.sampled_from(["batched", "unbatched", "packed"]))
    x = torch.randn((4, 3) if form == "unbatched" else (4, 4, 3), dtype=torch.float64)
    if form == "packed":
        x = pack_padded_sequence(x, [2, 4, 1, 3], enforce_sorted=False)
    leading = (depth * (1 + flags["bidirectional"]), *([] if form == "unbatched" else [4]))
    state = tuple(torch.randn(*leading, size, dtype=torch.float64) for size in (projected or 5, 5))
    state = state if kind is nn.LSTM else state[0]
    assert_exposed_like_native(network, x, data.draw(st.sampled_from([None, state])))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(data=st.data())
def test_any_convolution_sends_delta_through_its_feedback(data):
    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    sizes = st.tuples(*[st.integers(1, 2)] * rank)
    transposed = data.draw(st.booleans())
    padding = data.draw(st.sampled_from([0, 1] if transposed else [0, 1, 2, "same", "valid"]))
    modes = ["zeros"] if transposed else ["zeros", "reflect", "replicate", "circular"]
    conv = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(
        *(2, 4, data.draw(st.tuples(*[st.integers(1, 3)] * rank))),
        stride=1 if padding == "same" else data.draw(sizes),
        padding=padding,
        dilation=data.draw(sizes),
        groups=groups,
        bias=data.draw(st.booleans()),
        padding_mode=data.draw(st.sampled_from(modes)),
    ).double()
    leading = data.draw(st.sampled_from([(), (1,), (3,)]))
    x = torch.randn(*leading, 2, *[6] * rank, dtype=torch.float64, requires_grad=True)
    model, mirror = nn.Sequential(conv), copy.deepcopy(conv)
    mirror.weight.data = fa_runner.attach(model, "FA", example=x).feedback["0"]
    delta = torch.randn_like(mirror(x))
    actual = torch.autograd.grad(model(x), [x, conv.weight], delta)
    assert_same(actual, torch.autograd.grad(mirror(x), [x, mirror.weight], delta))


@given(shape=st.lists(st.integers(1, 4), min_size=1, max_size=5), outputs=st.integers(1, 4))
def test_linear_on_any_rank_before_an_in_place_op(shape, outputs):
    model = nn.Sequential(nn.Linear(shape[-1], outputs), nn.LeakyReLU(0.5, inplace=True)).double()
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    rule = fa_runner.attach(model, "FA", example=x)
    (output := model(x)).sum().backward()
    assert_same(x.grad, torch.where(output > 0, 1, 0.5).double() @ rule.feedback["0"])
