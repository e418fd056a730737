"""What the dry run knows of dataflow, of time and of the batch."""

import pytest
import torch
from nets import batch
from torch import nn

from fa_runner import attach, models
from fa_runner.graph import dataflow
from fa_runner.graph.dataflow import THINNING_FUNCTIONS

TABLES = {name: it for name, it in vars(dataflow).items() if isinstance(it, frozenset)}


@pytest.mark.parametrize("table", sorted(TABLES.keys() - {"THINNING_FUNCTIONS"}))
def test_every_listed_operation_is_one_of_pytorchs(table):
    known = {name.rstrip("012345") for name in dir(torch._C._functions)} | {"port"}
    assert {name.rstrip("012345") for name in TABLES[table]} <= known


def test_every_listed_function_is_one_of_pytorchs():
    missing = {name for name in THINNING_FUNCTIONS if not hasattr(nn.functional, name)}
    assert not missing


def test_a_custom_function_is_not_passive_for_its_name():
    class View(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.relu()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    class Spike(nn.Module):
        def forward(self, x):
            return View.apply(x)

    model = nn.Sequential(nn.Linear(6, 8), Spike(), nn.Linear(8, 4)).double()
    assert list(attach(model, "DFA", example=batch()[0]).feedback) == ["1"]


class BothWays(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.ahead, self.back, self.head = nn.GRUCell(6, 5), nn.RNNCell(6, 5), nn.Linear(5, 4)
        self.steps = steps

    def forward(self, x):
        ahead = back = None
        steps = self.steps(x)
        for early, late in zip(steps, steps[::-1], strict=True):
            ahead, back = self.ahead(early, ahead), self.back(late, back)
        return self.head(ahead + back)


@pytest.mark.parametrize(
    "steps", [lambda x: x.unbind(1), lambda x: [x[:, t] for t in range(x.shape[1])]]
)
def test_a_layer_that_is_called_at_each_position_knows_its_direction(steps):
    rule = attach(BothWays(steps).double(), "FA", example=batch(3, 6)[0])
    assert [layer.steps for layer in rule.plan.layers] == [1, 1, -1, -1, 0]


def test_recurrent_layers_know_how_time_is_laid_out():
    x = batch(3, 6)[0]
    layers = attach(nn.GRU(6, 5, bidirectional=True).double(), "FA", example=x).plan.layers
    assert [(ly.time_major, ly.steps) for ly in layers] == [(1, 0), (0, 1), (1, 0), (0, -1)]
    ours = attach(models.lstm((3, 6), 4, width=5).double(), "FA", example=x)
    assert [layer.steps for layer in ours.plan.layers] == [1, 0]


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(6, 5), nn.Linear(5, 4)

    def forward(self, x):
        logits = self.head(self.fc(x.transpose(0, 1)).mean(0))
        return {"loss": logits.sum(), "logits": logits}


@pytest.mark.parametrize("output", [None, "head"])
@pytest.mark.parametrize("length", [3, 5])
def test_the_batch_is_told_from_time_even_where_they_are_equal(length, output):
    plan = attach(TimeFirst().double(), "FA", example=batch(length, 6)[0], output=output).plan
    assert plan.layers[0].input_shape[:2] == (length, plan.samples) != (length, length)
