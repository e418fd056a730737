"""Zeroth-order rules, which try noise and see how the loss changes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.by_hand.chain import Chain, Pass

_EPSILON = 1e-3
_SAMPLES = 4  # of NP


def node_perturbation(rule: str, chain: Chain) -> Pass:
    def sample_losses(logits: Tensor) -> Tensor:
        rows = F.cross_entropy(logits.flatten(0, -2), chain.y.flatten(), reduction="none")
        return rows.view(len(logits), -1).mean(1)

    def train() -> None:
        activities = chain.activities()
        losses = sample_losses(chain.output(activities[-1].detach()))
        signals = [torch.zeros_like(h) for h in activities]
        with torch.no_grad():
            for _ in range(_SAMPLES):
                noise = [torch.randn(h.shape) for h in activities]
                h = chain.x
                for block, v in zip(chain.blocks, noise, strict=True):
                    h = block(h).add_(v, alpha=_EPSILON)
                slopes = (sample_losses(chain.output(h)) - losses) / (_EPSILON * len(h) * _SAMPLES)
                for signal, v in zip(signals, noise, strict=True):
                    signal.addcmul_(v, slopes.view(-1, *[1] * (v.ndim - 1)))
        torch.autograd.backward([losses.mean(), *activities], [None, *signals])

    return Pass(train)


def mezo(rule: str, chain: Chain) -> Pass:
    """The weights move in place, and z is drawn three times so that it is never held whole."""
    weights = list(chain.model.parameters())

    @torch.no_grad()
    def train() -> None:
        start = torch.get_rng_state()
        losses = []
        for step in (_EPSILON, -2 * _EPSILON):
            for weight in weights:
                weight.add_(torch.randn(weight.shape), alpha=step)
            losses.append(chain.loss(chain.logits()))
            torch.set_rng_state(start)
        slope = (losses[0] - losses[1]) / (2 * _EPSILON)
        for weight in weights:
            z = torch.randn(weight.shape)
            weight.add_(z, alpha=_EPSILON)
            weight.grad = z.mul_(slope)

    return Pass(train)
