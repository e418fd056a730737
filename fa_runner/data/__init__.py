"""Data sets as plain tensors. Configs name the loaders by these paths."""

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
from fa_runner.data.tables.load import csv
from fa_runner.data.texts import text
