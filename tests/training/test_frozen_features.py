"""Leading frozen layers are computed once, in users' models too, and no result changes."""

import pytest
import torch
from loops import loop_on
from nets import assert_same
from torch import nn
from torch.nn import functional as F

CPU = torch.device("cpu")


class Undeclared(nn.Module):
    def __init__(self, input_shape, outputs, first="plain"):
        super().__init__()
        self.register_buffer("gain", torch.tensor(0.5))
        self.conv, self.first = nn.Conv2d(1, 3, 3).requires_grad_(False), first
        self.norm = nn.BatchNorm1d(16)
        self.hidden, self.out = nn.Linear(27, 16), nn.Linear(16, outputs)

    def forward(self, x):
        x = x - x.mean(0) if self.first == "centred" else x
        x = F.dropout(x, 1e-4) if self.first == "dropped" else x
        x = x / x.max() if self.first == "largest" else x
        if self.first == "counted":
            self.gain.mul_(0.99)
        h = F.max_pool2d(F.relu(self.conv(x)), 2).view(x.size(0), -1) * self.gain
        return self.out(F.dropout(torch.tanh(self.norm(self.hidden(h))), 0.1, self.training))


class Declared(Undeclared):
    pure = True


def of_torch_modules(input_shape, outputs):
    body = nn.Sequential(nn.Conv2d(1, 3, 3).requires_grad_(False), nn.Flatten(), nn.Linear(108, 9))
    return nn.Sequential(body, nn.Tanh(), nn.Linear(9, outputs))


def model(name):
    return "model=custom", f"model._target_={__name__}.{name}", "optimizer=sgd", "subset=200"


def shape_of_inputs(*words):
    return loop_on(CPU, *words).splits.train.head(1)[0].shape[1:]


@pytest.mark.parametrize(
    ("words", "shape"),
    [
        (("mode=shallow", "model.hidden=[16]", "optimizer=sgd"), (16,)),
        (("mode=shallow", "model.hidden=[16]", "optimizer=sgd", "-m", "seed=0,1", "stack=2"), None),
        ((*model("Declared"), "mode=FA"), (3, 6, 6)),
        ((*model("Declared"), "mode=BP", "preconditioner=kfac"), (3, 6, 6)),
        ((*model("of_torch_modules"), "mode=BP"), (108,)),
    ],
)
def test_they_are_computed_once_and_change_nothing(fa_run, monkeypatch, words, shape):
    assert shape is None or shape_of_inputs(*words) == shape
    reusing = fa_run(*words, "epochs=2").results
    monkeypatch.setattr("fa_runner.training.frozen_features.LIMIT_BYTES", 0)
    plain = fa_run(*words, "epochs=2").results
    assert_same(*([run["test_loss"] for run in runs] for runs in (reusing, plain)), 1e-5)


@pytest.mark.parametrize(
    "words",
    [
        ("mode=shallow", "dataset.crop=1"),
        ("mode=shallow", "model.dropout=0.1"),
        *(
            (*model("Declared"), "mode=BP", f"+model.first={first}")
            for first in ("centred", "dropped", "largest", "counted")
        ),
    ],
)
def test_features_that_vary_are_not_kept(words):
    assert shape_of_inputs(*words) == (1, 8, 8)


def test_code_that_may_keep_a_state_is_run_in_every_step(fa_run):
    assert shape_of_inputs(*model("Undeclared"), "mode=BP") == (1, 8, 8)
    assert "does not say `pure = True`" in fa_run(*model("Undeclared"), "mode=BP").out
