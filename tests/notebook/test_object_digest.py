"""An edit to anything that a cell's object uses changes its digest, and nothing else does."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

from fa_runner.errors import SetupError
from fa_runner.jobs.object_digest import ObjectDigest

CELL = """
import dataclasses, enum, functools, logging, math, random, re, sys, types
import numpy as np, pandas as pd, torch
from torch import nn

WIDTH = 11
NAMES = {"alpha", "beta", "gamma"}
MASK = torch.ones(12)
TABLE = pd.DataFrame({"a": [13], "b": ["text"]})
ARRAY = np.arange(14)
SPACE = types.SimpleNamespace(rate=15)
PATTERN = re.compile("x{16}")
LOG = logging.getLogger("mine")
ACTIVATION = nn.Tanh
NORMED = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1, device="meta"), dim=None)
UNUSED = 99

@dataclasses.dataclass
class Config:
    depth: int = 17
    sizes: list = dataclasses.field(default_factory=lambda: [18])

class Kind(enum.Enum):
    ONE = 19

@functools.cache
def cached():
    return 20

@torch.no_grad()
def decorated():
    return 21

def scaled(factor):
    return lambda value: value * factor

scale = scaled(22)

def helper(count, *, step=23):
    return [helper(count - 24) for _ in range(count)] + [WIDTH]

bound = functools.partial(helper, step=25)

class Base(nn.Module):
    size = 26

    @property
    def half(self):
        return 27

    @staticmethod
    def fixed():
        return 28

    @functools.cached_property
    def once(self):
        return 29

class Net(Base):
    '''A docstring.'''

    def forward(self, x):
        super().forward(x)  # a comment
        print(math.pi, random.random(), np.random.rand(), torch.float32, file=sys.stderr)
        used = NAMES, MASK, TABLE, ARRAY, SPACE.rate, PATTERN, LOG, ACTIVATION, Config(), Kind.ONE
        used += NORMED, torch.ops.aten.sin(x)
        return used, cached(), decorated(), scale(1), bound(1), torch.relu(x), x in {"p", "q"}
"""


def digest(cell, name="Net"):
    scope = {"__name__": "__main__"}
    exec(cell, scope)
    return ObjectDigest(scope[name], name).text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "77") for number in range(11, 30)),
        ("aten.sin", "aten.cos"),
        ("gamma", "delta"),
        ("nn.Tanh", "nn.ReLU"),
        ("torch.relu", "torch.tanh"),
        ("torch.ones", "torch.zeros"),
        ('"text"', '"word"'),
        ("value * factor", "value + factor"),
        ("@torch.no_grad()", "@torch.enable_grad()"),
    ],
)
def test_an_edit_to_what_it_uses_changes_the_digest(old, new):
    assert CELL.count(old) == 1
    assert digest(CELL.replace(old, new)) != digest(CELL)


def test_layout_unused_values_and_draws_do_not_count():
    before = digest(CELL)
    edited = "\n\n" + CELL.replace("99", "98").replace("A docstring", "B").replace("a comment", "b")
    assert digest(edited + "\nrandom.random(), np.random.rand(), cached()") == before


@pytest.mark.zoo
def test_another_process_has_the_same_digest():
    ending = "from fa_runner.jobs.object_digest import *\nprint(ObjectDigest(Net, 'Net').text)"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", CELL + ending], env=environment)
    assert printed.decode().strip() == digest(CELL)


@pytest.mark.parametrize("start", ["import sizes\ndef make():", "def make():\n    import sizes"])
def test_a_users_module_counts_as_it_is_in_memory(start, tmp_path, monkeypatch):
    (tmp_path / "sizes.py").write_text("WIDTH = 1\ndef width():\n    return WIDTH\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sizes", raising=False)
    cell = f"{start}\n    return sizes.width()"
    before = digest(cell, "make")
    importlib.import_module("sizes").WIDTH = 2
    assert digest(cell, "make") != before


def test_a_named_file_and_a_patched_library_count(tmp_path, monkeypatch):
    path = tmp_path / "weights.pt"
    cell = f"import torch\nmake = lambda: (torch.nn.Linear, torch.load({str(path)!r}))"
    path.write_text("one")
    first = digest(cell, "make")
    path.write_text("other")
    second = digest(cell, "make")
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda self: None)
    assert len({first, second, digest(cell, "make")}) == 3


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("sizes = (n for n in [1])\nmake = lambda: next(sizes)", "make → sizes is a generator"),
        ("make = lambda: globals()['WIDTH']", "make → globals can reach"),
        ("import torch\nmake = lambda n: torch.load(f'{n}.pt')", "make → torch.load reads a file"),
        ("make = lambda: eval('WIDTH')", "make → eval can reach"),
        ("import os\nmake = lambda: os.environ['WIDTH']", "make reads the environment"),
        ("import __main__ as all\nmake = lambda: getattr(all, 'x')", "the whole notebook"),
    ],
)
def test_what_cannot_be_compared_is_refused_by_name(cell, words):
    with pytest.raises(SetupError, match=words):
        digest(cell, "make")
