"""A user's own torch `Dataset`s. They are streamed, so their random transforms stay random."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fa_runner.data.images import normalised_pixels
from fa_runner.data.samples import Source, Streamed, gather
from fa_runner.data.targets import encode_targets
from fa_runner.errors import SetupError

_FINGERPRINTED = 200  # inputs of each split that go into the fingerprint


def from_torch(built: Any, origin: str, *, task: str = "auto", workers: int = 0) -> Source:
    """`built` is one data set, a (train, test) pair, or a mapping with train, test and val."""
    if isinstance(built, tuple) and len(built) == 2 and not isinstance(built[0], Tensor):
        built = {"train": built[0], "test": built[1]}
    given = dict(built) if isinstance(built, Mapping) else {"train": built}
    given = {split: dataset for split, dataset in given.items() if dataset is not None}
    if "train" not in given or not set(given) <= {"train", "val", "test"}:
        raise SetupError(f"{origin} must give train, and may give test and val; not {list(given)}.")
    for split, dataset in given.items():
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise SetupError(f"The {split} set of {origin} must have a length above 0, and items.")
        if not isinstance(dataset[0], tuple | list) or len(dataset[0]) < 2:
            raise SetupError(f"The items of the {split} set of {origin} must be (input, target).")
    targets, classes = encode_targets({s: _targets(d) for s, d in given.items()}, task, origin)
    parts = {}
    for split, dataset in given.items():
        adapted = _Adapted(dataset, targets[split], f"the {split} set of {origin}")
        identity = hashlib.sha256(targets[split].numpy().tobytes())
        for row in range(0, len(adapted), max(1, len(adapted) // _FINGERPRINTED)):
            identity.update(adapted[row][0].double().numpy().tobytes())
        parts[split] = Streamed(adapted, identity.digest(), workers)
    return gather(parts, classes, origin)


def _targets(dataset: Any) -> np.ndarray:
    listed = getattr(dataset, "targets", None)
    if listed is not None and len(listed) == len(dataset):
        # torchvision's list saves decoding every image, if nothing changes it on the way out.
        rows = range(0, len(dataset), max(1, len(dataset) // 20))
        unchanged = getattr(dataset, "target_transform", None) is None
        if unchanged and all(np.array_equal(dataset[row][1], listed[row]) for row in rows):
            return np.asarray(listed)
    return np.stack([np.asarray(dataset[row][1]) for row in range(len(dataset))])


class _Adapted:
    def __init__(self, dataset: Any, targets: Tensor, name: str) -> None:
        self._dataset, self._targets, self._name = dataset, targets, name
        self._shape: torch.Size | None = None

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs = self._dataset[index][0]
        if isinstance(inputs, Image.Image):
            channels = 1 if Image.getmodebase(inputs.mode) == "L" else 3
            size = (inputs.height, inputs.width)
            inputs = torch.from_numpy(normalised_pixels(inputs, size, channels))
        else:
            inputs = torch.atleast_1d(torch.as_tensor(inputs))
            if inputs.ndim == 3 and not inputs.shape[2] <= 4 < inputs.shape[0]:
                inputs = inputs.movedim(0, -1)
        self._shape = self._shape or inputs.shape
        if inputs.shape != self._shape:
            raise SetupError(f"Sample {index} of {self._name} differs in shape from the first.")
        if inputs.is_floating_point() and not inputs.isfinite().all():
            raise SetupError(f"Sample {index} of {self._name} holds NaN or infinity.")
        return inputs, self._targets[index]
