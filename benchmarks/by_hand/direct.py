"""Rules that send a vector of the output's size straight to every block."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.by_hand.chain import Chain, Pass, apply_layer, parameters_of, pooling_for


def direct(rule: str, chain: Chain) -> Pass:
    feedback = [torch.randn(chain.classes, _rows(h).shape[1]) / 30 for h in chain.examples]
    stored = 1 / chain.classes - chain.targets(feedback[0])
    indices = torch.arange(len(stored))

    def delayed(logits: Tensor) -> Tensor:
        last = stored[indices]
        stored[indices] = chain.error(logits)
        return last

    sources = {"DRTP": chain.targets, "sDFA": lambda it: chain.error(it).sign(), "F3": delayed}
    source = sources.get(rule, chain.error)
    project = _noisy_product if rule == "noisyDFA" else torch.matmul

    def train() -> None:
        activities = chain.activities()
        logits = chain.output(activities[-1].detach())
        error = source(logits) / chain.y.numel()
        signals = [_shaped(project(error, b), h) for b, h in zip(feedback, activities, strict=True)]
        if rule == "DKP":
            for b, h in zip(feedback, activities, strict=True):
                b.grad = _rows(error).T @ _rows(h.detach())
        torch.autograd.backward([chain.loss(logits), *activities], [None, *signals])

    return Pass(train, feedback if rule == "DKP" else [], feedback)


def ndfa(rule: str, chain: Chain) -> Pass:
    heads = []
    for pooling, width in map(pooling_for, chain.examples):
        first = nn.Linear(width, 128, bias=False)
        second = nn.Linear(128, chain.classes, bias=False)
        heads.append(nn.Sequential(*pooling, first, nn.ReLU(), second))
    own = parameters_of(heads)
    weights = [*chain.model.parameters(), *own]

    def train() -> None:
        activities = chain.activities()
        logits = chain.output(activities[-1].detach())
        error = chain.error(logits) / chain.y.numel()
        inputs = [h.detach().requires_grad_() for h in activities]
        guesses = [head(h) for head, h in zip(heads, inputs, strict=True)]
        signals = torch.autograd.grad(guesses, inputs, [error] * len(heads), retain_graph=True)
        loss = sum(map(chain.loss, guesses), chain.loss(logits))
        torch.autograd.backward([loss, *activities], [None, *signals], inputs=weights)

    return Pass(train, own)


def fdfa(rule: str, chain: Chain) -> Pass:
    projecting = direct("DFA", chain)
    optimizer = torch.optim.Adam([b.zero_() for b in projecting.feedback], lr=1e-4)
    for layer in chain.layers:
        layer.forward = partial(_with_tangent, layer)

    def train() -> None:
        noise = []
        h = chain.x
        # Fused attention has no forward mode.
        with torch.no_grad(), forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            for block in chain.blocks:
                h, tangent = forward_ad.unpack_dual(block(h))
                noise.append(v := torch.randn(h.shape))
                h = forward_ad.make_dual(h, v if tangent is None else tangent + v)
            d = _rows(forward_ad.unpack_dual(chain.output(h)).tangent)
        projecting.train()
        for b, v in zip(projecting.feedback, noise, strict=True):
            b.grad = b.addmm(d.T, _rows(v), alpha=-1 / len(d))
        optimizer.step()

    return Pass(train, [], projecting.feedback)


def _noisy_product(error: Tensor, b: Tensor) -> Tensor:
    signal = error @ b
    noise = torch.empty_like(signal).normal_(0.03, 0.618)
    return signal.addcmul_(noise, error.abs().max()).mul_(b.shape[1] ** -0.5)


def _with_tangent(layer: Any, x: Tensor) -> Tensor:
    """PyTorch's forward mode would also multiply x by the weight's tangent, which is zero."""
    x, tangent = forward_ad.unpack_dual(x)
    z = apply_layer(layer, x, layer.weight, layer.bias)
    if tangent is None:
        return z
    return forward_ad.make_dual(z, apply_layer(layer, tangent, layer.weight, None))


def _rows(h: Tensor) -> Tensor:
    return h.movedim(1, -1).flatten(1) if h.ndim == 4 else h.flatten(0, -2)


def _shaped(signal: Tensor, h: Tensor) -> Tensor:
    """A map's signal is made in the channels-last layout that the map has."""
    return signal.view(h.movedim(1, -1).shape).movedim(-1, 1) if h.ndim == 4 else signal
