"""A refusal's way out is pasted, into Python and after fa-run, and has to work."""

import re
import shlex
import warnings

import pytest
import torch
from nets import gradients
from torch import nn

import fa_runner
from fa_runner import SetupError

MODELS = """
import torch
from torch import nn

class Distances(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres, self.inner = nn.Parameter(torch.randn(8, 8)), nn.Linear(8, 8)

    def forward(self, h):
        return self.inner(torch.cdist(h, self.centres))

class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 8), nn.Linear(64, 8)
        self.c, self.d = nn.Linear(8, 10), nn.Linear(8, 10)

    def forward(self, x):
        return self.c(self.a(x).relu()) + self.d(self.b(x).tanh().flip(1))

class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 10)

    def forward(self, x):
        return self.fc(self.fc(x).tanh() @ self.fc.weight)

def many():
    middle = [Distances() for _ in range(6)]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), *middle, nn.Linear(8, 10))

def normed():
    hidden = [nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)) for _ in range(2)]
    return nn.Sequential(nn.Flatten(), hidden[0], nn.Sequential(hidden[1]), nn.Linear(64, 10))

def branches():
    return nn.Sequential(nn.Flatten(), Branches())

def tied():
    return nn.Sequential(nn.Flatten(), Tied())

def squashed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 10), Flipped())

class Flipped(nn.Module):
    def forward(self, h):
        return h.flip(1).log_softmax(1)
"""
ADVICE = re.compile(r"(\w+=.*?) \(fa-run: (.*?)\)[.,]")
CASES = [("many", "FA"), ("normed", "KP"), ("branches", "DFA"), ("tied", "FA"), ("squashed", "DFA")]


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_advice_works_in_python(name, mode):
    exec(MODELS, scope := {})
    model, x = scope[name](), torch.randn(5, 64)
    with pytest.raises(SetupError) as refusal:
        fa_runner.KFAC(rule := fa_runner.attach(model, mode, example=x))
    options = eval(f"dict({ADVICE.search(str(refusal.value))[1]})")
    if name == "tied":
        fa_runner.KFAC(rule, **options)
    else:
        rule = fa_runner.attach(model, mode, example=x, **options)
    assert all(g.any() for g in gradients(model, rule, x, torch.arange(5)).values())
    assert name != "many" or len(rule.feedback) == 8  # the layers beside the centres keep the rule


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_advice_works_under_fa_run(name, mode, fa_run, tmp_path):
    (tmp_path / f"advised_{name}.py").write_text(MODELS)
    command = [
        "dataset=digits",
        "model=custom",
        f"model._target_=advised_{name}.{name}",
        f"mode={mode}",
    ]
    command += ["preconditioner=kfac"] * (name == "tied")
    pasted = shlex.split(ADVICE.search(fa_run.error(*command))[2])
    assert fa_run(*command, *pasted).result["status"] == "finished"


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.head = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        return self.head(x + self.c(self.b(self.a(x).relu()).relu()))


def test_layers_that_fall_to_the_inner_rule_are_named_until_it_is_chosen():
    x = torch.randn(5, 6)
    with pytest.warns(UserWarning, match=r"2 of 3 hidden layers .* inner rule, FA: a, b\."):
        fa_runner.attach(Skip(), "DFA", example=x)
    with warnings.catch_warnings(action="error"):
        fa_runner.attach(Skip(), "DFA", example=x, inner="FA")
        fa_runner.attach(Skip(), "FA", example=x)
