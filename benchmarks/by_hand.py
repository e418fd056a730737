"""Steps of four rules as a researcher would write them for one chain of blocks, with no hooks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Block = Callable[[Tensor], Tensor]
RULES = ("BP", "DFA", "DRTP", "local")


def pass_by_hand(
    rule: str, blocks: Sequence[Block], output: Block, x: Tensor, y: Tensor
) -> tuple[Callable[[], None], list[nn.Parameter]]:
    """A function that fills the gradients, and the parameters of any heads."""
    activities = _activities(blocks, x)
    classes = output(activities[-1]).shape[-1]
    heads = [_head(h, classes) for h in activities]
    feedback = [torch.randn(classes, _units(h).numel()) / 30 for h in activities]

    def loss_of(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2), y.flatten())

    def backprop() -> None:
        h = x
        for block in blocks:
            h = block(h)
        loss_of(output(h)).backward()

    def direct() -> None:
        activities = _activities(blocks, x)
        logits = output(activities[-1].detach())
        targets = F.one_hot(y, classes).float()
        error = (logits.detach().softmax(-1) - targets if rule == "DFA" else targets) / y.numel()
        signals = [_shaped(error @ b, h) for b, h in zip(feedback, activities, strict=True)]
        torch.autograd.backward([loss_of(logits), *activities], [None, *signals])

    def local() -> None:
        activities = _activities(blocks, x)
        loss = loss_of(output(activities[-1].detach()))
        for head, h in zip(heads, activities, strict=True):
            loss = loss + loss_of(head(h))
        loss.backward()

    own = [weight for head in heads for weight in head.parameters()] if rule == "local" else []
    return {"BP": backprop, "DFA": direct, "DRTP": direct, "local": local}[rule], own


def _activities(blocks: Sequence[Block], x: Tensor) -> list[Tensor]:
    activities = []
    for block in blocks:
        activities.append(block(x))
        x = activities[-1].detach()
    return activities


def _units(h: Tensor) -> torch.Size:
    return h.shape[1:] if h.ndim == 4 else h.shape[-1:]


def _shaped(signal: Tensor, h: Tensor) -> Tensor:
    """A map's signal is made in the channels-last layout that the map has."""
    return signal.view(h.movedim(1, -1).shape).movedim(-1, 1) if h.ndim == 4 else signal


def _head(h: Tensor, classes: int) -> nn.Module:
    if h.ndim != 4:
        return nn.Linear(h.shape[-1], classes)
    side = h.shape[-1]
    while h.shape[1] * side**2 > 2048:
        side //= 2
    pool = nn.AvgPool2d(h.shape[-1] // side)
    return nn.Sequential(pool, nn.Flatten(), nn.Linear(h.shape[1] * side**2, classes))
