"""`parts`: which taps stay, and what passes between them."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import ALL_MODES, assert_same, awake, batch, gradients, in_zoo
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import models
from fa_runner.planning.assignment import BUILT_IN
from fa_runner.planning.parts import most_even_cuts

TAPPED = [mode for mode in ALL_MODES if BUILT_IN[mode.lower()].tapped]


def five_layers():
    return models.mlp((6,), 4, hidden=[8, 8, 8, 8], activation="tanh").double()


def taps_of(model, x, parts):
    return [tap.name for tap in fa_runner.attach(model, "DFA", example=x, parts=parts).plan.taps]


@given(st.lists(st.integers(0, 50), min_size=2, max_size=8), st.data())
def test_no_other_cuts_are_more_even(work, data):
    parts = data.draw(st.integers(2, len(work)))
    *offsets, total = itertools.accumulate(work)

    def squares(cuts):
        ends = [0, *(offsets[cut] for cut in cuts), total]
        return sum((end - start) ** 2 for start, end in itertools.pairwise(ends))

    found = most_even_cuts(offsets, total, parts)
    choices = list(itertools.combinations(range(len(offsets)), parts - 1))
    assert tuple(found) in choices
    assert squares(found) == min(map(squares, choices))


def test_parts_share_the_arithmetic_and_not_the_layers_or_the_weights():
    wide_input = models.mlp((100,), 4, hidden=[10] * 6)
    assert taps_of(wide_input, torch.randn(3, 100), 2) == ["act1"]
    # Most of a ResNet's weights are in its last stage, but each block does about the same work.
    resnet = models.resnet((3, 8, 8), 10, depth=32, width=4)
    assert taps_of(resnet, torch.randn(3, 3, 8, 8), 3) == ["block5", "block10"]


def test_dfa_in_parts_follows_the_formula():
    model, (x, y) = five_layers(), batch()
    rule = fa_runner.attach(model, "DFA", example=x, parts=2)
    actual = gradients(model, rule, x, y)
    assert list(rule.feedback) == ["act2"]
    layers = [module for module in model if isinstance(module, nn.Linear)]
    with torch.no_grad():
        h = [x]
        for layer in layers[:-1]:
            h.append(layer(h[-1]).tanh())
        delta = error = (layers[-1](h[-1]).softmax(1) - F.one_hot(y, 4)) / len(y)
        for depth in (5, 4, 3, 2, 1):
            assert_same(actual[f"fc{depth}.weight"], delta.T @ h[depth - 1])
            signal = (
                error @ rule.feedback["act2"] if depth == 3 else delta @ layers[depth - 1].weight
            )
            delta = signal * (1 - h[depth - 1] ** 2)
    signals = [wire.signal for wire in rule.wiring]
    assert signals[:3] == ["backprop from fc2", "DFA at tap act2", "backprop from fc4"]


@pytest.mark.parametrize("mode", TAPPED)
def test_under_every_rule_parts_are_those_taps_with_backprop_between(mode):
    (x, y), found = batch(), []
    for placing in ({"parts": 2}, {"taps": ["act2"], "inner": "BP"}):
        torch.manual_seed(1)
        model = five_layers()
        rule = awake(fa_runner.attach(model, mode, example=x, **placing))
        found.append(gradients(model, rule, x, y))
    assert_same(*found, 0)
    assert found[0]["fc1.weight"].any()


def test_another_inner_rule_can_be_named_and_a_rule_without_taps_is_left_alone():
    x, _ = batch()
    rule = fa_runner.attach(five_layers(), "DFA", example=x, parts=2, inner="FA")
    assert rule.wiring[0].signal == "FA from fc2"
    rule = fa_runner.attach(five_layers(), "FA", example=x, parts=2, layers={"fc3": "shallow"})
    assert rule.wiring[1].signal == "FA from fc3"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": 6}, "parts=6 needs 5 taps, and this model has 4. Use parts=5 or fewer"),
        ({"parts": 1}, "2 or more, not 1"),
        ({"parts": 2.5}, "whole number"),
        ({"parts": 2, "layers": {"fc1": "DRTP"}}, "one rule for all taps"),
    ],
)
def test_parts_that_cannot_be_had_are_refused(options, message):
    with pytest.raises(fa_runner.SetupError, match=message):
        fa_runner.attach(five_layers(), "DFA", example=batch()[0], **options)


@pytest.mark.parametrize("mode", ["local", *in_zoo("DRTP", "PC")])
def test_the_table_says_that_a_part_uses_backprop(fa_run, mode):
    words = ("model.width=8", "model.depth=4", "epochs=1", "subset=200", "mode.parts=2")
    outcome = fa_run("-m", f"mode=BP,{mode}", *words)
    (result,) = (result for result in outcome.results if result["mode"] == mode)
    assert result["config"]["mode"]["inner"] == "BP"
    assert "the model is cut into parts, with backprop inside each." in " ".join(
        outcome.out.split()
    )


def test_a_tap_with_only_frozen_layers_below_it_is_never_chosen():
    widths = [(64, 64), (64, 8), (8, 8)]
    hidden = [it for sizes in widths for it in (nn.Linear(*sizes), nn.Tanh())]
    model = nn.Sequential(*hidden, nn.Linear(8, 4))
    model[0].requires_grad_(False)
    rule = fa_runner.attach(model, "DRTP", example=torch.randn(3, 64), parts=2)
    assert list(rule.feedback) == ["3"]
