"""This process's place in a distributed run.

Ranks are replicas, each with the whole model and a share of every batch, or the stages of a
pipeline, each with the whole batch and a share of the model.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Value = TypeVar("Value")
_are_stages = False  # no context variable, since a GPU's backward pass has a thread of its own


def rank() -> int:
    return torch.distributed.get_rank() if world_size() > 1 else 0


def world_size() -> int:
    running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if running else 1


def replica() -> int:
    return 0 if _are_stages else rank()


def replicas() -> int:
    return 1 if _are_stages else world_size()


@contextmanager
def ranks_as(parallel: str | None) -> Iterator[None]:
    """For the time of one job, whose setting `parallel` this is."""
    global _are_stages
    before = _are_stages
    _are_stages = parallel == "pipeline"
    try:
        yield
    finally:
        _are_stages = before


def average_over_ranks(tensor: torch.Tensor) -> None:
    if replicas() > 1:
        torch.distributed.all_reduce(tensor)
        tensor /= replicas()


def average_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """In one message. Every rank has to have a gradient for the same parameters."""
    if replicas() > 1 and (gradients := [p.grad for p in parameters if p.grad is not None]):
        joined = torch.cat([gradient.flatten() for gradient in gradients])
        average_over_ranks(joined)
        for gradient, part in zip(
            gradients, joined.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(part.view(gradient.shape))


def from_every_rank(value: Value) -> list[Value]:
    if world_size() == 1:
        return [value]
    gathered: list[Any] = [None] * world_size()
    torch.distributed.all_gather_object(gathered, value)
    return gathered


def from_first_rank(compute: Callable[[], Value]) -> Value:
    """Only rank 0 calls `compute`; every rank gets what it returned."""
    if world_size() == 1:
        return compute()
    shared: list[Any] = [compute() if rank() == 0 else None]
    torch.distributed.broadcast_object_list(shared)
    return shared[0]
