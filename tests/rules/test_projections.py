"""Launay et al.'s two changes to DFA: one matrix for all taps, and the error at the features."""

import itertools

import pytest
import torch
from nets import assert_same, batch, gradients
from torch import nn
from torch.nn import functional as F

import fa_runner


def deep():
    widths = (6, 8, 8, 7)
    hidden = (m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.Tanh()))
    return nn.Sequential(*hidden, nn.Linear(7, 4)).double()


def deltas(model, x, signals):
    return [signal * (1 - model[: 2 * i + 2](x) ** 2) for i, signal in enumerate(signals)]


@pytest.mark.parametrize("mode", ["DFA", "DKP"])
def test_taps_of_one_width_share_a_matrix(mode):
    model, (x, y) = deep(), batch()
    rule = fa_runner.attach(model, mode, example=x, share_feedback=True)
    found, b = gradients(model, rule, x, y), rule.feedback
    assert b["1"].data_ptr() == b["3"].data_ptr() != b["5"].data_ptr()
    with torch.no_grad():
        e = (model(x).softmax(1) - F.one_hot(y, 4)) / 5
        for index, delta in enumerate(deltas(model, x, [e @ b["1"], e @ b["1"], e @ b["5"]])):
            assert_same(found[f"{2 * index}.bias"], delta.sum(0))
        if mode == "DKP":
            assert_same(next(rule.parameters()).grad, e.T @ (model[:2](x) + model[:4](x)))


def test_the_gradient_at_the_features_is_projected():
    model, (x, y) = deep(), batch()
    rule = fa_runner.attach(model, "DFA", example=x, error_at="features")
    found, b = gradients(model, rule, x, y), rule.feedback
    assert {name: matrix.shape for name, matrix in b.items()} == {"1": (7, 8), "3": (7, 8)}
    assert rule.wiring[2].signal == "backprop from 6"
    with torch.no_grad():
        g = (model(x).softmax(1) - F.one_hot(y, 4)) / 5 @ model[6].weight
        for index, delta in enumerate(deltas(model, x, [g @ b["1"], g @ b["3"], g])):
            assert_same(found[f"{2 * index}.bias"], delta.sum(0))


@pytest.mark.parametrize(
    ("mode", "part", "message"),
    [
        ("DRTP", slice(7), "features have none"),
        ("DFA", slice(6), "straight from a linear"),
        ("DFA", slice(3), "no tap"),
    ],
)
def test_where_the_features_have_no_error(mode, part, message):
    with pytest.raises(fa_runner.SetupError, match=message):
        fa_runner.attach(deep()[part], mode, example=batch()[0], error_at="features")
