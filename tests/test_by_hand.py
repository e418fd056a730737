"""The benchmarks' hand-written passes compute what the rules do."""

import copy
import importlib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner.files import choices_of
from fa_runner.rules.feedback import Channel

RULES = sorted(choices_of("mode") - {"untrained"})
STREAM = torch.Generator()


@pytest.fixture
def by_hand(monkeypatch):
    """In float64, and with one stream for all of a rule's draws."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    monkeypatch.setattr(Channel, "next_generator", lambda *_: STREAM)
    torch.set_default_dtype(torch.float64)
    yield importlib.import_module("benchmarks.by_hand")
    torch.set_default_dtype(torch.float32)


def loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def laid_out(tensor, like):
    """By hand, a map's feedback is flat, with the channels last."""
    if tensor.shape == like.shape:
        return tensor
    return tensor.movedim(1, -1).flatten(1) if like.ndim else tensor.max()


def assert_same_steps(by_hand, name, model, x, y, **options):
    """Two steps, since some rules carry a state from one to the next."""
    twin = copy.deepcopy(model)
    hand = by_hand.pass_by_hand(name, by_hand.Chain(twin, x, y))
    rule = fa_runner.attach(model, name, example=x, **options)
    rule.set_epoch(0)
    with torch.no_grad():
        for ours, theirs in zip(rule.feedback.values(), hand.feedback, strict=True):
            theirs.copy_(laid_out(ours.abs() if name in ("uSF", "frSF") else ours, theirs))
        for ours, theirs in zip(rule.modules and rule.parameters(), hand.parameters, strict=False):
            ours.copy_(theirs)
    sides = [*model.parameters(), *rule.parameters()], [*twin.parameters(), *hand.parameters]
    for step in range(2):
        for weight in (*sides[0], *sides[1]):
            weight.grad = None
        STREAM.manual_seed(step)
        rule.backward(loss, x, y, torch.arange(len(y)) if name == "F3" else None)
        torch.manual_seed(step)
        hand.train()
        for ours, theirs in zip(*sides, strict=True):
            assert_close(ours, theirs)
            assert (ours.grad is None) == (theirs.grad is None)
            if ours.grad is not None:
                assert_close(ours.grad, theirs.grad)


def assert_close(ours, theirs):
    assert (laid_out(ours, theirs) - theirs).norm() <= 1e-6 * theirs.norm() + 1e-14


@pytest.mark.parametrize("name", RULES)
def test_a_pass_by_hand_gives_the_rules_gradients(by_hand, name):
    torch.manual_seed(0)
    hidden = [module for _ in range(3) for module in (nn.Linear(8, 8), nn.Tanh())]
    model = nn.Sequential(*hidden, nn.Linear(8, 3))
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(4)  # so that the `auto` rates fall below their limits
    assert_same_steps(by_hand, name, model, torch.randn(6, 8), torch.randint(3, (6,)))
