"""Data sets as plain tensors. Configs name the loaders by these paths."""

from importlib import import_module
from typing import Any

from fa_runner.data.arrays import npz
from fa_runner.data.builtin import (
    cifar10,
    cifar100,
    digits,
    fashion_mnist,
    mnist,
    synth_classification,
    synth_regression,
)
from fa_runner.data.images.load import folder

# These import pandas, which other data can do without.
_HOMES = {"csv": "tables.load", "text": "texts"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fa_runner.data' has no attribute {name!r}")
    return getattr(import_module(f"fa_runner.data.{_HOMES[name]}"), name)
