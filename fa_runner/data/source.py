"""What a loader gives: each split's samples, in tensors or streamed from a torch `Dataset`.

Images are (batch, rows, columns, channels), and tokens are int64. Targets are int64 class labels,
one a sample or one a position, or rows of floats.
"""

import hashlib
import pickle
import re
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from fa_runner.data.holdout import FEW_NUMBERS, Holdout, row_digests
from fa_runner.data.outlines import outlines_of
from fa_runner.errors import SetupError, first_line

Pair = tuple[Tensor, Tensor]
IGNORED = -100  # the label of a position that does not count, and the token of padding


@dataclass(eq=False)
class InMemory:
    inputs: Tensor
    targets: Tensor
    sent_to: torch.device | None = None  # where batches go, if the whole stays on the host
    originals: Tensor | None = None  # a digest of each sample as its file has it
    without_prompt: Tensor | None = None  # the inputs as they would be, if they have a prompt

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def _compared(self) -> Tensor:
        """What copies of a sample have in common."""
        return self.inputs if self.without_prompt is None else self.without_prompt

    @cached_property
    def digests(self) -> Tensor:
        """One for each sample's inputs."""
        return row_digests(self._compared)

    @cached_property
    def outlines(self) -> Tensor:
        return outlines_of(self._compared)

    @property
    def form(self) -> str:
        return form_of(self._compared[0])

    @property
    def small_inputs(self) -> Tensor | None:
        """All the inputs, if each has so few numbers that two may be equal by chance."""
        return self._compared if self._compared[0].numel() <= FEW_NUMBERS else None

    def read(self, batches: Sequence[Tensor]) -> Iterator[Pair]:
        # One transfer for the whole epoch, so that no step waits for the host.
        rows = torch.cat(list(batches)).to(self.inputs.device)
        for batch in rows.split([len(batch) for batch in batches]):
            inputs, targets = (it.index_select(0, batch) for it in (self.inputs, self.targets))
            if self.sent_to:
                inputs = inputs.to(self.sent_to)
                targets = targets.to(self.sent_to)
            yield inputs, targets

    def only(self, rows: Tensor) -> "InMemory":
        originals = None if self.originals is None else self.originals[rows]
        plain = None if self.without_prompt is None else self.without_prompt[rows]
        return InMemory(
            self.inputs[rows], self.targets[rows], originals=originals, without_prompt=plain
        )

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
    targets: Tensor
    digests: Tensor
    outlines: Tensor
    form: str
    small_inputs: Tensor | None = None
    originals: Tensor | None = None
    device: torch.device | None = None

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


Samples = InMemory | Streamed


def form_of(sample: Tensor) -> str:
    """Where it is the same, the copies of a sample have its digest."""
    return f"{tuple(sample.shape)} {sample.dtype}"


def inputs_of(parts: Mapping[str, Samples]) -> tuple[Tensor, Tensor | None]:
    """Of all the samples together: their digests, and their inputs if those are small."""
    small = [inputs for part in parts.values() if (inputs := part.small_inputs) is not None]
    inputs = torch.cat([part.double() for part in small]) if len(small) == len(parts) else None
    return torch.cat([part.digests for part in parts.values()]), inputs


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any, batches: Sequence[Tensor]) -> None:
        self._dataset = dataset
        self._batches = batches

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
    title: str
    val: Samples | None = None
    notes: list[str] = field(default_factory=list)  # how the files were taken, for the user
    vocabulary: int | None = None  # how many tokens there are, if the inputs are tokens
    padded: bool = False  # some rows of tokens end in IGNORED
    target_shape: tuple[int, ...] = ()  # of a regression target, which is stored as one row
    per_position: bool = False  # each step of a sequence has a target
    encoding: dict[str, Any] | None = None  # plain values that turn raw data into inputs
    target_names: list[str] | None = None
    groups: dict[str, np.ndarray] | None = None  # by split, the name of each sample's group
    steady: Samples | None = None  # `train` without its random transform, if it has one
    is_built_in: bool = False
    prepared_from: tuple[int, ...] | None = None  # the shape of images that a processor has had
    # From a loader that splits by itself: the digests of the raw data, and of the split.
    digest: bytes | None = None
    split: str | None = None
    official: tuple[str, ...] = ()  # the held-out splits that such a loader did not draw

    @property
    def is_running_text(self) -> bool:
        return self.per_position and bool(self.split)

    def content(self) -> bytes:
        """What the fingerprint is taken from."""
        parts = (self.train, self.val, self.test)
        return self.digest or b"".join(part.digest() if part else b"-" for part in parts)

    def training_labels(self) -> Tensor | None:
        """Class numbers or flags, if each sample has its own."""
        return self.train.targets if self.classes and not self.per_position else None


def gather(
    parts: Mapping[str, Samples], classes: list[str] | None, title: str, **details: Any
) -> Source:
    """As for ImageNet, a lone `val` is what results are reported on."""
    if "test" in parts:
        return Source(parts["train"], parts["test"], classes, title, parts.get("val"), **details)
    source = Source(parts["train"], parts.get("val"), classes, title, **details)
    if source.test:
        source.groups = source.groups and {**source.groups, "test": source.groups["val"]}
        source.notes.append("With no test set, the val set serves as one.")
    return source


def cut_to_subset(source: Source, holdout: Holdout) -> Source:
    """The source cut down to `subset`. Loaders that are slow to read have done so already."""
    parts = {s: part for s in SPLITS if isinstance(part := getattr(source, s), InMemory)}
    if not (holdout.subset and parts) or source.split:
        return source
    rows = holdout.kept_rows({s: len(part) for s, part in parts.items()}, source.training_labels())
    cut: dict[str, Any] = {s: part.only(rows[s]) for s, part in parts.items()}
    groups = source.groups and {s: source.groups[s][rows[s].numpy()] for s in parts}
    return replace(source, groups=groups, **cut)


def require_room(needed: float, max_bytes: float, what: str) -> None:
    if needed > max_bytes:
        raise SetupError(
            f"{what} needs about {needed / 2**20:,.0f} MiB, and the limit is "
            f"{max_bytes / 2**20:,.0f} MiB. Use a part of it, or raise limits.memory_mb."
        )


def require_readable(path: str, growth: int, max_bytes: float) -> None:
    """`growth` is the bytes of memory that a byte of the file takes while it is read."""
    if not Path(path).is_file():
        raise SetupError(f"dataset.path={path} is not a file.")
    require_room(Path(path).stat().st_size * growth, max_bytes, f"Reading {path}")


SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_ANY_SPLIT = "|".join(sorted(_SPLIT_WORDS, key=len, reverse=True))
_JOINED = re.compile(rf"([xy]?)({_ANY_SPLIT})([xy]|set|data|images|labels)?")


def words_of(name: str) -> list[str]:
    """The words of a name. seg_train, TrainSet and Xtest have two each."""
    words: list[str] = []
    for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name):
        joined = _JOINED.fullmatch(word.lower())
        words += filter(None, joined.groups()) if joined else [word.lower()]
    return words


def split_named(name: str) -> str | None:
    return next((_SPLIT_WORDS[word] for word in words_of(name) if word in _SPLIT_WORDS), None)


def named_by_user(splits: Any, example: str) -> dict[str, Any]:
    if not isinstance(splits, Mapping) or "train" not in splits or set(splits) - set(SPLITS):
        raise SetupError(
            f"dataset.splits must name train, and may name val and test, as in {example}."
        )
    return {split: splits[split] for split in SPLITS if splits.get(split) is not None}


Parts = dict[str, Samples]  # by the field of the source
_placed: "weakref.WeakKeyDictionary[Source, tuple[torch.device, Parts]]"
_placed = weakref.WeakKeyDictionary()


def held_bytes(source: Source) -> int:
    parts = (source.train, source.val, source.test)
    return sum(p.inputs.nbytes + p.targets.nbytes for p in parts if isinstance(p, InMemory))


def placed(source: Source, device: torch.device) -> Parts:
    """Samples that would take half of a GPU's free memory stay on the host."""
    if source not in _placed or _placed[source][0] != device:
        _placed.clear()
        whole = 2 * held_bytes(source) < _free_bytes(device)
        parts = {name: getattr(source, name) for name in ("train", "val", "test", "steady")}
        _placed[source] = device, {k: _place(v, device, whole) for k, v in parts.items() if v}
    return _placed[source][1]


def _place(samples: Samples, device: torch.device, whole: bool) -> Samples:
    if isinstance(samples, InMemory) and not whole:
        return InMemory(samples.inputs, samples.targets, sent_to=device)
    return samples.to(device)


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
