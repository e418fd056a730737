"""A researcher's model, loss and rule, each with a state that lies in no tensor of a module."""

import numpy as np
import torch
from torch import nn

import fa_runner


class Permuted(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.order = np.random.permutation(64)
        self.layers = nn.Sequential(nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, outputs))

    def forward(self, x):
        return self.layers(x.flatten(1)[:, self.order])


class WarmingUp:
    def __init__(self):
        self.steps = 0

    def __call__(self, output, targets):
        self.steps += torch.is_grad_enabled()
        return nn.functional.cross_entropy(output, targets) * min(1, self.steps / 10)


class Normalised(fa_runner.DirectRule):
    first = None

    def source(self, error, batch):
        if self.first is None and not batch.probing:
            self.first = error.abs().mean()
        return error if batch.probing else error / self.first * batch.weights
