"""A tap: a place in the model that receives a direct rule's signal, and that signal's layout."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fa_runner.graph.dataflow import Port


@dataclass(frozen=True)
class Tap:
    port: Port
    units: tuple[int, ...]  # B has the shape (outputs, *units)
    over_time: bool = False  # reached once per step; the steps are stacked as axis 1
    sequence: bool = False  # one B serves every position
    aligned: bool = False  # each position has an error of its own
    batch_axis: int = 0  # the tap's axis that matches the error's first

    @property
    def name(self) -> str:
        return self.port.name

    @property
    def width(self) -> int:
        return math.prod(self.units)

    def fold(self, vector: Tensor) -> Tensor:
        """Positions of the output that the tap does not have all send to the same place."""
        return vector if self.aligned or vector.ndim == 2 else vector.flatten(1, -2).sum(1)

    def project(self, vector: Tensor, matrix: Tensor, shape: torch.Size) -> Tensor:
        """vector · B, in the tapped tensor's shape."""
        if len(shape) == 2:
            return vector @ matrix
        if self.port.channels_last and not self.sequence:
            # Same numbers; the backward kernels are far slower on mixed layouts.
            matrix = matrix.movedim(1, -1)
            return (vector @ matrix.flatten(1)).unflatten(1, matrix.shape[1:]).movedim(-1, 1)
        signal = vector @ matrix.flatten(1)
        if not self.sequence:
            return signal.view(shape)
        if not self.aligned:
            signal = signal.view(len(signal), *[1] * (len(shape) - 2), -1)
        return signal.movedim(0, self.batch_axis).expand(shape)

    def correlate(self, vector: Tensor, activity: Tensor) -> Tensor:
        """vectorᵀ · activity, in B's shape."""
        if self.sequence:
            activity = self.fold(activity.movedim(self.batch_axis, 0))
        rows = vector.flatten(0, -2)
        return (rows.T @ activity.reshape(len(rows), -1).to(rows.dtype)).view(-1, *self.units)

    def check(self, activity: Tensor) -> None:
        if tuple(activity.shape[-1 if self.sequence else 1 :]) != self.units:
            raise RuntimeError(
                f"Tap '{self.name}' has the shape {tuple(activity.shape)}, but its feedback was "
                f"made for {self.units} units. Keep to the input size of the example."
            )
