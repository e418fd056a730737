"""A measurement leaves a user's rule as it was, wherever that keeps its state."""

import collections
import functools
import io
import itertools
import logging
import queue
import random
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from nets import assert_same, batch, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner


@dataclass(slots=True)
class Slotted:
    count: int = 0


def counting():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def raised(holder):
    holder.count += 1
    return holder.count


def appended(items):
    items.append(1)
    return len(items)


def tallied(table):
    table["calls"] += 1
    return table["calls"]


def descent():
    weight = nn.Parameter(torch.ones(()))
    return weight, torch.optim.Adam([weight], 0.1)


@torch.enable_grad()
def descended(pair):
    weight, optimizer = pair
    weight.square().backward()  # onto the earlier gradients
    optimizer.step()
    return weight.item()


def rebound(tensor):
    tensor.data = torch.ones(len(tensor) + 1)
    return len(tensor)


# How to make a state, and how to advance it and get a number.
STATES = {
    "list": (list, appended),
    "deque": (collections.deque, appended),
    "bytes": (bytearray, appended),
    "set": (set, lambda it: it.add(len(it)) or len(it)),
    "counter": (collections.Counter, tallied),
    "nested": (lambda: {"a": [(SimpleNamespace(count=0),)]}, lambda it: raised(it["a"][0][0])),
    "slots": (Slotted, raised),
    "tensor": (lambda: torch.zeros(()), lambda it: it.add_(1).item()),
    "tensor's data": (lambda: torch.zeros(1), rebound),
    "array": (lambda: np.zeros(1), lambda it: np.add(it, 1, out=it)[0]),
    "torch's stream": (torch.Generator, lambda it: torch.rand((), generator=it).item()),
    "numpy's stream": (lambda: np.random.default_rng(0), lambda it: it.random()),
    "numpy's old stream": (lambda: np.random.RandomState(0), lambda it: it.rand()),
    "python's stream": (lambda: random.Random(0), lambda it: it.random()),
    "iterator": (lambda: (iter(range(1, 99)),), lambda it: next(it[0])),
    "closure": (counting, lambda it: it()),
    "partial": (lambda: functools.partial(appended, []), lambda it: it()),
    "module": (lambda: nn.BatchNorm1d(1), lambda it: it(torch.eye(2, 1)).any() * it.running_mean),
    "optimizer": (descent, descended),
}


def trained(make_rule, measures, **options):
    torch.manual_seed(0)
    model = mlp()
    x, y = batch()
    rule = fa_runner.attach(model, make_rule(), example=x, **options)
    optimizer = torch.optim.SGD([*model.parameters(), *rule.parameters()], 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        if measures:
            fa_runner.alignment(rule, F.cross_entropy, x, y)
        rule.backward(F.cross_entropy, x, y)
        if measures:
            fa_runner.alignment(rule, F.cross_entropy, x, y)
        optimizer.step()
    return model.state_dict(), rule.state_dict()


def assert_undisturbed(make_rule, **options):
    assert_same(trained(make_rule, True, **options), trained(make_rule, False, **options), 0)


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize("owner", ["instance", "class"])
def test_any_kind_of_state_is_put_back(kind, owner):
    make, advance = STATES[kind]

    def make_rule():
        class Keeping(fa_runner.DirectRule):
            def __init__(self, **options):
                super().__init__(**options)
                if owner == "instance":
                    self.kept = {"state": make()}

            def source(self, error, batch):
                return error * advance(self.kept["state"])

        if owner == "class":
            Keeping.kept = {"state": make()}
        return Keeping

    assert_undisturbed(make_rule)


class Counting(fa_runner.DirectRule):
    calls = 0

    def source(self, error, batch):
        self.calls += 1
        return error * (self.calls % 4)


def test_a_counter_that_is_no_attribute_of_the_instance_is_put_back():
    def make_rule():
        calls = 0

        class Shared(fa_runner.DirectRule):
            def source(self, error, batch):
                nonlocal calls
                calls += 1
                Shared.calls = getattr(Shared, "calls", 0) + 1
                return error * (calls + Shared.calls)

        return Shared

    assert_undisturbed(make_rule)


class Drifting(fa_runner.LayerwiseRule):
    def refresh(self, matrix, weight, feedback):
        matrix.mul_(feedback.state.setdefault("calls", torch.zeros(())).add_(1))
        weight.mul_(0.9)


def test_the_rules_of_single_layers_and_the_inner_rule_are_put_back():
    assert_undisturbed(lambda: "FA", layers={"0": Counting, "4": Drifting})
    assert_undisturbed(lambda: "DFA", taps=["3"], inner=Drifting)


class Annealed(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class WithHeads(fa_runner.TapRule):
    def head(self, site):
        return Annealed(site.shape[0], site.outputs)

    def objective(self, visit):
        return visit.task_loss(visit.prediction)


class SteppingItself(fa_runner.PassRule):
    """Its optimizer holds the model's weights, and a tensor that its state_dict replaces."""

    def prepare(self, network):
        self.gain = nn.Parameter(torch.ones(()))
        self.optimizer = torch.optim.Adam([self.gain, *network.parameters()], 0.1)

    def train(self, network, x, y):
        trace = network.run(x)
        loss = network.loss(trace)
        self.optimizer.zero_grad()
        (loss * self.gain).backward()
        self.optimizer.step()
        return trace.output, loss

    def state_dict(self):
        return {"gain": self.gain.detach()}

    def load_state_dict(self, state):
        self.gain = nn.Parameter(state["gain"])


@pytest.mark.parametrize("kind", [WithHeads, SteppingItself])
def test_heads_and_what_a_rules_own_optimizer_steps_are_put_back(kind):
    assert_undisturbed(lambda: kind)


def test_the_weights_of_a_large_model_are_put_back_from_a_file(monkeypatch):
    monkeypatch.setattr("fa_runner.hooks.snapshot._MOST_COPIED_BYTES", 0)
    assert_undisturbed(lambda: SteppingItself)


class Scheduled(fa_runner.DirectRule):
    def __init__(self, *, is_careful, **options):
        super().__init__(**options)
        self.is_careful = is_careful
        self.factors = (1 / n for n in itertools.count(1))

    def source(self, error, batch):
        return error if self.is_careful and batch.probing else error * next(self.factors)


def test_a_running_generator_is_refused_in_a_measurement_and_not_moved():
    assert_undisturbed(lambda: Scheduled, is_careful=True)
    model = mlp()
    x, y = batch()
    rule = fa_runner.attach(model, Scheduled, example=x, is_careful=False)
    with pytest.raises(fa_runner.SetupError, match="advances the iterator"):
        fa_runner.alignment(rule, F.cross_entropy, x, y)
    rule.backward(F.cross_entropy, x, y)
    first = model[0].weight.grad.clone()
    rule.remove()
    model.zero_grad()
    fa_runner.attach(model, "DFA", example=x).backward(F.cross_entropy, x, y)
    assert_same(first, model[0].weight.grad, 0)


def test_a_rule_may_log_from_a_measurement():
    seen = []
    file = io.StringIO()
    lines = queue.Queue()

    class Logging(fa_runner.DirectRule):
        def __init__(self):
            super().__init__()
            self.outlets = file, lines, logging.getLogger(__name__)

        def source(self, error, batch):
            seen.append(batch.probing)
            self.outlets[0].write("line")
            self.outlets[1].put("line")
            return error

    x, y = batch()
    fa_runner.alignment(fa_runner.attach(mlp(), Logging, example=x), F.cross_entropy, x, y)
    assert (seen, file.getvalue(), lines.qsize()) == ([True], "line", 1)


class CountingPredictions(fa_runner.PassRule):
    calls = 0

    def train(self, network, x, y):
        self.calls += 1
        trace = network.run(x)
        network.backward(network.loss(trace) * (self.calls % 4))
        return trace.output, network.loss(trace)

    def predict(self, network, x):
        self.calls += 1
        return network.observe(x).output


class ByStep(CountingPredictions):
    def train(self, network, x, y):
        self.calls = network.step
        return super().train(network, x, y)


def own(kind):
    return "mode=DFA", f"mode._target_={__name__}.{kind.__name__}", "model.hidden=[8]", "epochs=2"


def test_fa_run_trains_a_counting_rule_as_if_nothing_were_measured(fa_run):
    measured = fa_run(*own(CountingPredictions), "alignment.every=3")
    assert_same(measured.weights, fa_run(*own(ByStep), "alignment.every=0").weights, 0)


CALLS = []


class InGlobal(fa_runner.DirectRule):
    def source(self, error, batch):
        return error * appended(CALLS)


class InClass(fa_runner.DirectRule):
    calls: ClassVar = collections.deque()

    def source(self, error, batch):
        return error * appended(self.calls)


class InGenerator(Scheduled):
    def __init__(self, **options):
        super().__init__(is_careful=False, **options)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(InGlobal, "when a measurement is repeated"), (InGenerator, "advances the iterator")],
)
def test_fa_run_refuses_a_state_that_cannot_be_put_back(fa_run, kind, cause):
    assert cause in fa_run.error(*own(kind))


def test_a_dry_run_leaves_a_rules_class_as_it_was(fa_run):
    assert fa_run(*own(InClass), "dry_run=true").status == 0
    assert not InClass.calls
