"""A data set made ready for a run: split, scaled and on the device."""

import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from fa_runner.data import traces, transforms
from fa_runner.data.batches import Split, Splits
from fa_runner.data.holdout import AUTOMATIC, INDEPENDENT, Holdout
from fa_runner.data.images.processor import Processor, white_level
from fa_runner.data.partition import Partition
from fa_runner.data.source import (
    Source,
    Streamed,
    cut_to_subset,
    held_bytes,
    placed,
)
from fa_runner.errors import SetupError, listing
from fa_runner.streams import global_streams_restored, seed_global_streams

_STREAMED_SAMPLE = 1000  # how many streamed samples the mean and deviation are taken from


class Data:
    """What does not depend on a run's seed, and so can serve a whole sweep.

    A user's data is split here, the same for every seed, and scaled by its training part alone.
    The built-in sets draw their validation part for each seed.
    """

    def __init__(
        self,
        source: Source,
        holdout: Holdout = Holdout(),  # noqa: B008
        *,
        standardize: bool | Literal["inputs"] = True,
        whiten_patches: int = 0,
        image_size: Sequence[int] | None = None,
        processor: Processor | None = None,
        pads_first: bool = False,
    ) -> None:
        """Images go through the `processor`, or else are stretched to any `image_size`."""
        if holdout.group not in (AUTOMATIC, INDEPENDENT) and not (source.groups or source.split):
            raise SetupError("This data has no groups, so dataset.group must be auto or none.")
        source = cut_to_subset(source, holdout)
        self.title = source.title
        self.classes = source.classes
        self.holdout = holdout
        self._partition = Partition(source, holdout)
        self.lineage: Sequence[traces.Trace] = ()  # what a run's first weights were trained on
        self.fingerprint = _fingerprint(source)

        source = self._source  # a running text may have lost some held-out targets
        streamed = isinstance(source.train, Streamed)
        train = self._partition.rows["train"]
        sample = _STREAMED_SAMPLE if streamed or source.vocabulary else len(source.train)
        with global_streams_restored(torch.device("cpu")):
            seed_global_streams(0, "statistics")
            inputs, targets = next(source.train.read([train[:: max(1, len(train) // sample)]]))
        self.vocabulary = source.vocabulary
        self.encoding = dict(source.encoding or {})
        is_scaled = self.vocabulary or "columns" in self.encoding or source.prepared_from
        self.scaling = transforms.Scaling.fit(inputs, bool(standardize) and not is_scaled)
        if inputs.ndim == 4 and (processor or image_size):
            self._fit_to_model(inputs, processor, image_size or ())
        if pads_first and not source.per_position:
            self.scaling = replace(self.scaling, pads_first=True)
        if whiten_patches:
            some = self.scaling(inputs[:: math.ceil(inputs.numel() / transforms.SAMPLED_NUMBERS)])
            self.scaling = replace(
                self.scaling, whitening=transforms.fit_filter(some, whiten_patches)
            )
        self.input_shape = tuple(self.scaling(inputs[:1]).shape[1:])
        self.stored_as = "floats" if inputs.is_floating_point() else "whole numbers"
        self.target_shape = source.target_shape or tuple(targets.shape[1:])
        self.has_groups = bool(source.groups)
        self.per_position = source.per_position
        self.padded = source.padded
        self.is_running_text = source.is_running_text
        amounts = self.target_shape[-1:] if self.per_position else targets.shape[1:]
        self.outputs = len(self.classes) if self.classes else amounts[0]
        self.task = _task(targets, self.classes)
        self.targets_are_probabilities = bool(
            self.classes or 0 <= targets.min() <= targets.max() <= 1
        )
        if self.task == "regression" and not source.is_built_in:
            self.encoding["targets"] = self._target_scales(standardize is True)
        self.held_bytes = held_bytes(source)

    @property
    def _source(self) -> Source:
        return self._partition.source

    @property
    def split_digest(self) -> str:
        return self._partition.digest

    @property
    def predicts_tokens(self) -> bool:
        """As a language model does."""
        return self.per_position and self.outputs == self.vocabulary

    @property
    def kind(self) -> str:
        return traces.kind_of(self._source)

    @property
    def notes(self) -> list[str]:
        """What was found in the files, and what was left out."""
        notes = [*self._source.notes, *self._partition.notes]
        if not self.classes or self.is_running_text:
            return notes
        kind = "labels" if self.task == "multilabel" else "classes"
        each = " at each position" if self.task == "positions" else ""
        return [*notes, f"{len(self.classes)} {kind}{each}: {listing(self.classes, most=12)}"]

    def no_effect(self, config: Mapping[str, Any]) -> set[str]:
        """The dotted keys that cannot matter for this data."""
        source = self._source
        given = source.official if source.split else self._partition.parts()
        idle = {
            "dataset.test_fraction": "test" in given,
            # 0 still turns the data's own validation set off.
            "val_fraction": "val" in given and config["val_fraction"],
            "dataset.standardize": source.vocabulary and self.task != "regression",
        }
        return {key for key, is_idle in idle.items() if is_idle}

    def split_seed(self, seed: int) -> int:
        return self._partition.split_seed(seed)

    def split(self, seed: int, device: torch.device) -> Splits:
        samples = placed(self._source, device)
        rows = self._partition.rows_for(seed)
        targets = transforms.target_scaling(self.encoding)
        scalings = self.scaling.to(device), targets and targets.to(device)
        parts = {s: Split(samples[self._partition.holder(s)], rows[s], *scalings) for s in rows}
        return Splits(parts["train"], parts.get("val"), parts["test"])

    def trace(self, seed: int) -> traces.Trace:
        """Of the training samples."""
        return traces.trace_of(self._partition.whole, self._partition.rows_for(seed)["train"])

    def after(
        self, lineage: Sequence[traces.Trace], to_avoid: Sequence[traces.Trace], seed: int
    ) -> "Data":
        """For weights that were trained on the `lineage`. Nothing `to_avoid` is held out."""
        other = copy.copy(self)
        other.lineage = lineage
        if to_avoid:
            other._partition = self._partition.after(to_avoid, seed)
        return other

    def scaled_by(
        self, scaling: transforms.Scaling | None, targets: Sequence[Any] | None
    ) -> "Data":
        other = copy.copy(self)
        other.scaling = scaling or self.scaling
        other.input_shape = other.scaling.shape_from(self.input_shape)
        other.encoding = self.encoding | ({"targets": targets} if targets else {})
        return other

    def _fit_to_model(
        self, images: Tensor, processor: Processor | None, size: Sequence[int]
    ) -> None:
        prepared_from = self._source.prepared_from
        self.encoding["stored_shape"] = prepared_from or (images.shape[3], *images.shape[1:3])
        if not processor:
            self.scaling = replace(self.scaling, size=(size[0], size[1]))
            return
        self.encoding["processor"] = processor.definition
        if not prepared_from:
            self.scaling = transforms.Scaling.through(processor, white_level(images))

    def _target_scales(self, standardize: bool) -> list[dict[str, Any]]:
        """For each number of a target. Those of a map, or along a sequence, share theirs."""
        amounts = self._source.train.targets[self._partition.rows["train"]]
        width = amounts.shape[1]
        shape = self.target_shape
        own = shape[-1] if self.per_position or len(shape) == 1 else 1
        mean = torch.zeros(own)
        scale = torch.ones(own)
        if standardize:
            mean, scale = transforms.moments(amounts.reshape(-1, own))
        names: Sequence[str | None] = self._source.target_names or [None] * width
        means, scales = (part.repeat(width // own).tolist() for part in (mean, scale))
        columns = zip(names, means, scales, strict=True)
        return [{"name": name, "mean": mean, "scale": scale} for name, mean, scale in columns]


def _fingerprint(source: Source) -> str:
    return hashlib.sha256(source.content()).hexdigest()[:16]


def _task(targets: Tensor, classes: list[str] | None) -> str:
    if targets.is_floating_point():
        return "multilabel" if classes else "regression"
    return "classification" if targets.ndim == 1 else "positions"
