"""Samples as they are stored: in tensors, or streamed from a torch `Dataset`.

Images are (batch, rows, columns, channels), and tokens are int64. Targets are int64 class labels,
one a sample or one a position, or float32 rows.
"""

import hashlib
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from fa_runner.errors import SetupError, first_line

Pair = tuple[Tensor, Tensor]
IGNORED = -100  # the label of a position that does not count, as in PyTorch's losses


class Samples(Protocol):
    def __len__(self) -> int: ...

    def read(self, batches: Sequence[Tensor]) -> Iterator[Pair]:
        """Inputs and targets for each batch of row numbers."""

    def to(self, device: torch.device) -> "Samples": ...

    def digest(self) -> bytes: ...


@dataclass(eq=False)
class InMemory:
    inputs: Tensor
    targets: Tensor
    sent_to: torch.device | None = None  # where batches go, if the whole stays on the host

    def __len__(self) -> int:
        return len(self.targets)

    def read(self, batches: Sequence[Tensor]) -> Iterator[Pair]:
        # One transfer for the whole epoch, so that no step waits for the host.
        rows = torch.cat(list(batches)).to(self.inputs.device)
        for batch in rows.split([len(batch) for batch in batches]):
            inputs, targets = (
                self.inputs.index_select(0, batch),
                self.targets.index_select(0, batch),
            )
            if self.sent_to:
                inputs, targets = inputs.to(self.sent_to), targets.to(self.sent_to)
            yield inputs, targets

    def to(self, device: torch.device) -> "InMemory":
        return InMemory(self.inputs.to(device), self.targets.to(device))

    def digest(self) -> bytes:
        digest = hashlib.sha256(repr(tuple(self.inputs.shape)).encode())
        for tensor in (self.inputs, self.targets):
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.digest()


# Inside a joblib worker the default method is one that DataLoader cannot use. Forking is unsafe on
# macOS, and Windows cannot do it.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@dataclass(eq=False)
class Streamed:
    dataset: Any
    identity: bytes
    workers: int
    device: torch.device | None = None
    former_identity: bytes | None = None  # as the first release computed it

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, batches: Sequence[Tensor]) -> Iterator[Pair]:
        workers = self.workers if len(batches) > 1 else 0
        loader: DataLoader[Any] = DataLoader(
            _Batches(self.dataset, batches),
            batch_size=None,
            num_workers=workers,
            multiprocessing_context=START_METHOD if workers else None,
            pin_memory=self.device is not None and self.device.type == "cuda",
        )
        try:
            loaded = iter(loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise SetupError(
                f"The data set cannot be sent to worker processes ({first_line(error)}). "
                "Define its functions at the top of a module, or set dataset.workers=0."
            ) from error
        for batch in loaded:
            if isinstance(batch, str):
                raise SetupError(batch)
            inputs, targets = (part.to(self.device, non_blocking=True) for part in batch)
            yield inputs, targets

    def to(self, device: torch.device) -> "Streamed":
        return replace(self, device=device)

    def digest(self) -> bytes:
        return self.identity


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any, batches: Sequence[Tensor]) -> None:
        self._dataset, self._batches = dataset, batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        try:
            return default_collate([self._dataset[row] for row in self._batches[index].tolist()])
        except SetupError as error:
            # Raised in a worker, it would come back buried in that worker's traceback.
            return str(error)


@dataclass(eq=False)
class Source:
    """What a loader gives. Without `test`, a part of `train` is held out as the test set."""

    train: Samples
    test: Samples | None
    classes: list[str] | None  # None for regression
    origin: str
    val: Samples | None = None
    notes: list[str] = field(default_factory=list)  # how the files were taken, for the user
    vocabulary: int | None = None  # how many tokens there are, if the inputs are tokens
    target_shape: tuple[int, ...] = ()  # of a regression target, which is stored as one row
    per_position: bool = False  # each step of a sequence has a target
    encoding: dict[str, Any] | None = None  # plain values that turn raw data into inputs
    digest: bytes | None = None  # of the raw data, from a loader that splits and scales by itself


@dataclass(frozen=True)
class Holdout:
    """The share of all samples that is the test set, and the share of the rest that validates."""

    test: float = 0.2
    val: float = 0.1

    def sizes(self, total: int, unit: str) -> dict[str, int]:
        test = max(1, round(self.test * total))
        val = max(1, round(self.val * (total - test))) if self.val else 0
        if total - test - val < 2:
            raise SetupError(
                f"dataset.test_fraction={self.test} and val_fraction={self.val} leave too few of "
                f"{total} {unit} to train on."
            )
        sizes = {"train": total - test - val, "val": val, "test": test}
        return {split: size for split, size in sizes.items() if size}


def gather(
    parts: Mapping[str, Samples], classes: list[str] | None, origin: str, **details: Any
) -> Source:
    """As for ImageNet, a lone `val` is what results are reported on."""
    if "test" in parts:
        return Source(parts["train"], parts["test"], classes, origin, parts.get("val"), **details)
    source = Source(parts["train"], parts.get("val"), classes, origin, **details)
    if source.test:
        source.notes.append("With no test set, the val set serves as one.")
    return source
