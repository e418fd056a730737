"""Difference target propagation."""

import itertools

import torch
from torch import Tensor, nn

from benchmarks.by_hand.chain import Chain, Pass, parameters_of


def dtp(rule: str, chain: Chain) -> Pass:
    inverses = [_inverse(*pair) for pair in itertools.pairwise(chain.examples)]
    rows = chain.y.numel()

    def train() -> None:
        activities = chain.activities()
        h = [activity.detach() for activity in activities]
        top = h[-1].detach().requires_grad_()
        chain.loss(chain.output(top)).backward()
        gaps = [top.grad * (0.1 * rows)]  # h − t
        misses = []
        for index, inverse in reversed(list(enumerate(inverses))):
            with torch.no_grad():
                gaps.insert(0, inverse(h[index + 1]) - inverse(h[index + 1] - gaps[0]))
                noisy = h[index].add(torch.randn(h[index].shape), alpha=0.1)
                output = chain.blocks[index + 1](noisy)
            misses.append((inverse(output) - noisy).square().sum())
        signals = [gap / rows for gap in gaps]
        torch.autograd.backward([sum(misses) / (2 * rows), *activities], [None, *signals])

    return Pass(train, parameters_of(inverses))


def _inverse(lower: Tensor, upper: Tensor) -> nn.Module:
    if upper.ndim != 4:
        return nn.Sequential(nn.Linear(upper.shape[-1], lower.shape[-1]), nn.Tanh())
    enlarging = [] if upper.shape[2:] == lower.shape[2:] else [nn.Upsample(lower.shape[2:])]
    conv = nn.Conv2d(upper.shape[1], lower.shape[1], 3, padding=1)
    return nn.Sequential(*enlarging, conv.to(memory_format=torch.channels_last), nn.Tanh())
