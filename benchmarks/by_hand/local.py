"""Rules that give each block a loss of its own."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.by_hand.chain import Chain, Pass, parameters_of, pooling_for


def local(rule: str, chain: Chain) -> Pass:
    return _with_heads(chain, [_linear_head(h, chain.classes) for h in chain.examples])


def auglocal(rule: str, chain: Chain) -> Pass:
    """For hidden layers of one width, where a head has one of them and the output layer."""
    *hidden, output = chain.layers
    above = zip(hidden[1:], chain.activations[1:], strict=True)
    heads = [*(nn.Sequential(*block, output) for block in above), output]
    return _with_heads(chain, [copy.deepcopy(head) for head in heads])


def predsim(rule: str, chain: Chain) -> Pass:
    heads = [nn.ModuleList([_linear_head(h, chain.classes), _sim_head(h)]) for h in chain.examples]

    def train() -> None:
        activities = chain.activities()
        loss = chain.loss(chain.output(activities[-1].detach()))
        targets = _unit_rows(chain.targets(loss))
        for (pred, sim), h in zip(heads, activities, strict=True):
            features = sim(h).flatten(2).std(2) if h.ndim == 4 else sim(h)
            gap = _gram_distance(_unit_rows(features), targets) / chain.y.numel() ** 2
            loss = loss + 0.01 * chain.loss(pred(h)) + 0.99 * gap
        loss.backward()

    return Pass(train, parameters_of(heads))


def cwcomp(rule: str, chain: Chain) -> Pass:
    def logits_of(h: Tensor) -> Tensor:
        maps = h.flatten(2) if h.ndim == 4 else h.flatten(0, -2)[..., None]
        squares = (maps - maps.detach().amin((1, 2), keepdim=True)).square()
        reach = squares.detach().amax((1, 2))[:, None]
        groups = squares.mean(2).tensor_split(chain.classes, 1)
        return torch.stack([group.mean(1) for group in groups], 1) * (10 / reach.clamp(1, 10))

    return Pass(_local_losses(chain, [logits_of] * len(chain.blocks)))


def _with_heads(chain: Chain, heads: Sequence[nn.Module]) -> Pass:
    return Pass(_local_losses(chain, heads), parameters_of(heads))


def _local_losses(chain: Chain, heads: Sequence[Callable]) -> Callable[[], None]:
    def train() -> None:
        activities = chain.activities()
        loss = chain.loss(chain.output(activities[-1].detach()))
        for head, h in zip(heads, activities, strict=True):
            loss = loss + chain.loss(head(h))
        loss.backward()

    return train


def _linear_head(h: Tensor, classes: int) -> nn.Module:
    pooling, width = pooling_for(h)
    linear = nn.Linear(width, classes)
    return nn.Sequential(*pooling, linear) if pooling else linear


def _sim_head(h: Tensor) -> nn.Module:
    if h.ndim == 4:
        conv = nn.Conv2d(h.shape[1], h.shape[1], 3, padding=1, bias=False)
        return conv.to(memory_format=torch.channels_last)
    return nn.Linear(h.shape[-1], h.shape[-1], bias=False)


def _unit_rows(rows: Tensor) -> Tensor:
    rows = rows.flatten(0, -2)
    return F.normalize(rows - rows.mean(1, keepdim=True), eps=1e-8)


def _gram_distance(a: Tensor, t: Tensor) -> Tensor:
    """‖aaᵀ − ttᵀ‖², in the form whose products are smaller."""
    if len(a) <= a.shape[1]:
        return (a @ a.T - t @ t.T).square().sum()
    return (a.T @ a).square().sum() - 2 * (a.T @ t).square().sum() + (t.T @ t).square().sum()
