"""Messages from each rank to the next, which travel while both of them compute.

A transfer starts only once its receiver has made room for it. So a header announces each message,
and a rank takes a message only when it has made room for the next one, or knows that none follows.
"""

import json
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fa_runner.ranks import rank

MOST_UNDER_WAY = 2  # messages that the next rank has yet to take in
_ALIGNMENT = 64


class _Announced(NamedTuple):
    text: Tensor
    content: Tensor
    transfers: list[Any]
    is_marked: bool


@dataclass
class Traffic:
    """What one rank has sent, and how long it has waited."""

    bytes_up: int = 0
    bytes_down: int = 0
    waited_seconds: float = 0.0

    def clear(self) -> None:
        vars(self).update(vars(Traffic()))

    def wait_for(self, transfers: Iterable[Any]) -> None:
        with self.waiting():
            for transfer in transfers:
                transfer.wait()

    def waiting(self) -> AbstractContextManager[None]:
        return self._timed(sign=1)

    def working(self) -> AbstractContextManager[None]:
        """Within `waiting`, for time that does not count as such."""
        return self._timed(sign=-1)

    @contextmanager
    def _timed(self, sign: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.waited_seconds += sign * (time.perf_counter() - began)


class Link:
    def __init__(self, device: torch.device) -> None:
        self.traffic = Traffic()
        self._device = device
        self._under_way: deque[list[tuple[Any, Tensor]]] = deque()
        self._marks_next = False
        self._header: tuple[Any, Tensor] | None = None  # the one that is listened for
        self._next: _Announced | None = None

    def send(self, facts: Any, tensors: Sequence[Tensor]) -> None:
        """`facts` go as JSON. The tensors are copied, and keep their layout in memory."""
        while len(self._under_way) >= MOST_UNDER_WAY:
            self._finish_oldest()
        layouts, content = _packed(tensors)
        text = torch.frombuffer(bytearray(json.dumps([facts, layouts]).encode()), dtype=torch.uint8)
        self._post(torch.tensor([len(text), len(content), self._marks_next]), text, content)
        self._marks_next = False

    def flush(self) -> None:
        """Says that no message follows for now. A sender must not wait for other ranks before."""
        if self._under_way:
            self._post(torch.zeros(3, dtype=torch.int64))
        while self._under_way:
            self._finish_oldest()

    def receive(self) -> tuple[Any, list[Tensor]]:
        message = self._next or self._announced()
        assert message is not None
        self._next = self._announced()
        self.traffic.wait_for(message.transfers)
        facts, layouts = json.loads(message.text.numpy().tobytes())
        return facts, _unpacked(layouts, message.content)

    def mark_next(self) -> None:
        """The receiver sees this as soon as it has taken the message before."""
        self._marks_next = True

    @property
    def next_is_marked(self) -> bool:
        return self._next is not None and self._next.is_marked

    def _post(self, *tensors: Tensor) -> None:
        self._under_way.append([(dist.isend(tensor, rank() + 1), tensor) for tensor in tensors])
        self.traffic.bytes_up += sum(tensor.nbytes for tensor in tensors)

    def _finish_oldest(self) -> None:
        self.traffic.wait_for(transfer for transfer, _ in self._under_way.popleft())

    def _announced(self) -> _Announced | None:
        transfer, header = self._header or self._listen()
        self._header = None
        self.traffic.wait_for([transfer])
        text_bytes, content_bytes, is_marked = header.tolist()
        if not text_bytes:
            return None
        text = torch.empty(text_bytes, dtype=torch.uint8)
        content = torch.empty(content_bytes, dtype=torch.uint8, device=self._device)
        transfers = [dist.irecv(tensor, rank() - 1) for tensor in (text, content)]
        self._header = self._listen()
        return _Announced(text, content, transfers, bool(is_marked))

    def _listen(self) -> tuple[Any, Tensor]:
        header = torch.empty(3, dtype=torch.int64)
        return dist.irecv(header, rank() - 1), header


def _packed(tensors: Sequence[Tensor]) -> tuple[list[Any], Tensor]:
    """One row of bytes, and where each tensor lies in it."""
    layouts = []
    size = 0
    for tensor in tensors:
        strides = torch.empty_like(tensor, device="meta").stride()
        layouts.append([str(tensor.dtype).removeprefix("torch."), tensor.shape, strides, size])
        size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    content = tensors[0].new_zeros(size, dtype=torch.uint8)
    for place, tensor in zip(_unpacked(layouts, content), tensors, strict=True):
        place.copy_(tensor.detach())
    return layouts, content


def _unpacked(layouts: Sequence[Any], content: Tensor) -> list[Tensor]:
    """Each is `data`, so that autograd takes no change of one for a change of the others."""
    return [
        content[start:].view(getattr(torch, dtype)).as_strided(shape, strides).data
        for dtype, shape, strides, start in layouts
    ]
