"""Small float64 networks, and ways to get their gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fa_runner.files import CONF

ALL_MODES = sorted({path.stem for path in (CONF / "mode").glob("*.yaml")} - {"untrained"})
# FF needs a wider input than the nets here have, and SoftHebb makes its own updates.
MODES = [mode for mode in ALL_MODES if mode not in ("FF", "SoftHebb")]
WITH_HEADS = ["NDFA", "local", "predsim", "AugLocal", "CwComp"]
WITHOUT_KFAC = ["PEPITA", "PC", "PCALM", "ePC", "EP", "DTP", "FF", "SoftHebb", "NP", "MeZO"]
ENERGIES = ["PC", "PCALM", "ePC", "EP"]
WHOLE_PASS = ["FDFA", *WITHOUT_KFAC]
MATRIX_MODES = [mode for mode in MODES if mode not in WITH_HEADS + WHOLE_PASS]
# By family, for the slow tests. `make test` takes the first, and the zoo the others.
ONE_OF_EACH = ["BP", "KP", "F3", "local", "PC", "SoftHebb", "NP", "shallow"]
THE_OTHERS = [mode for mode in ALL_MODES if mode not in ONE_OF_EACH]


def in_zoo(*cases):
    """Further cases of a slow test, which `make test-zoo` runs."""
    return [pytest.param(*c if isinstance(c, tuple) else [c], marks=pytest.mark.zoo) for c in cases]


def usable(mode, **limits):
    """Those of the hardware limits that mean something under the rule."""
    if mode in ("NDFA", "DTP"):
        return {key: limits[key] for key in limits.keys() - {"feedback_bits", "sparsity"}}
    return limits if mode in (*MATRIX_MODES, "FDFA", "PEPITA") else {}


def mlp(*middle):
    """Layers 0, 2 and the last; activations 1 and 3."""
    layers = [nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 7), nn.Tanh(), *middle, nn.Linear(7, 4)]
    return nn.Sequential(*layers).double()


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 5, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(20, 4)),
    ).double()


def batch(*shape, size=5):
    return torch.randn(size, *(shape or (6,)), dtype=torch.float64), torch.randint(4, (size,))


def randomised(model):
    with torch.no_grad():
        for parameter in model.parameters():
            fan = parameter[0].numel() if parameter.ndim > 1 else 1
            parameter.normal_(0, fan**-0.5)
    return model.double()


def gradients(model, rule, x, y, loss_fn=F.cross_entropy):
    model.zero_grad()
    if rule is not None and rule.name in WHOLE_PASS:
        rule.backward(loss_fn, x, y)
    else:
        if rule is not None:
            rule.set_targets(y, indices=torch.arange(len(y)))
        output = model(**x) if isinstance(x, dict) else model(*x) if type(x) is tuple else model(x)
        loss_fn(output, y).backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def weight_of(model, key):
    """The weight that a key of `rule.feedback` stands for."""
    named = dict(model.named_parameters(remove_duplicate=False))
    return named[key] if key in named else named[f"{key}.weight"]


def copy_weights_to_feedback(model, rule):
    for key, matrix in rule.feedback.items():
        matrix.copy_(weight_of(model, key).detach())


def assert_same(actual, expected, tolerance=1e-10, **options):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, **options)


def awake(rule):
    """Fills the heads and the feedback that start at zero, and so would send no signal."""
    generator = torch.Generator().manual_seed(0)
    for tensor in (*rule.parameters(), *rule.feedback.values()):
        if not tensor.any():
            tensor.data.copy_(torch.randn(tensor.shape, generator=generator) / 3)
    return rule
