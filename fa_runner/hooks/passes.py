"""The state that all of an attached rule's hooks share."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class PassState:
    paused: bool = False
    probing: bool = False  # a measurement is under way, from which nothing may be learned
    open: bool = False  # inside a call of the whole model
    training: bool = False
    loss_scale: float | Tensor = 1.0
    # What `set_targets` gave, until a pass takes it; then what that pass took.
    offered: tuple[Tensor, Tensor | None] | None = None
    taken: tuple[Tensor, Tensor | None] | None = None

    @property
    def active(self) -> bool:
        return not self.paused and torch.is_grad_enabled()
