from typing import Any

import torch
from torch import Tensor

from fa_runner.errors import require_choice
from fa_runner.ranks import from_every_rank, world_size
from fa_runner.rules.base import Batch, DirectRule


class F3(DirectRule):
    """Feed-forward with delayed feedback (Flügel et al. 2023): h receives e′B.

    e′ is the error that each sample had when it was last seen, and at first that of a zero
    output under `loss`, which defaults to "ce" for class labels and to "mse" otherwise.
    """

    needs_targets = True
    needs_indices = True

    def __init__(self, *, loss: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        if loss is not None:
            require_choice("loss", loss, ("ce", "bce", "mse"))
        self.loss = loss
        self._errors = torch.empty(0)  # N·e of each sample; NaN until it is seen
        self._fresh = torch.empty(0, dtype=torch.bool)  # written since the ranks last shared

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        assert batch.indices is not None
        self._reserve(int(batch.indices.max()) + 1, error)
        indices = batch.indices.to(error.device, non_blocking=True)
        stored = self._errors[indices]
        delayed = torch.where(stored.isnan(), self._error_of_zero_output(batch), stored)
        if not batch.probing:
            self._errors[indices] = error.to(stored.dtype) * (batch.size / batch.loss_scale)
            self._fresh.index_fill_(0, indices, True)
        return delayed * (batch.loss_scale / batch.size)

    def _error_of_zero_output(self, batch: Batch) -> Tensor:
        targets = batch.targets
        assert targets is not None
        outputs = targets.shape[-1]
        loss = self.loss or ("ce" if batch.has_labels else "mse")
        if loss == "ce":
            return targets.mean(-1, keepdim=True) - targets
        return (0.5 - targets) / outputs if loss == "bce" else -2 * targets / outputs

    def _reserve(self, samples: int, like: Tensor) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self._errors, self._fresh = self._errors.to(like.device, dtype), self._fresh.to(like.device)
        missing = samples - len(self._errors)
        if missing > 0:
            unseen = self._errors.new_full((missing, *like.shape[1:]), torch.nan)
            self._errors = torch.cat([self._errors, unseen])
            self._fresh = torch.cat([self._fresh, self._fresh.new_zeros(missing)])

    def state_dict(self) -> dict[str, Tensor]:
        return {"errors": self._errors}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._errors = state["errors"].clone()
        if len(self._fresh) < len(self._errors):
            self._fresh = self._errors.new_zeros(len(self._errors), dtype=torch.bool)
        self._fresh = self._fresh[: len(self._errors)]

    def synchronize(self) -> None:
        if world_size() == 1:
            return
        indices = self._fresh.nonzero()[:, 0]
        for rows, errors in from_every_rank((indices.cpu(), self._errors[indices].cpu())):
            if len(rows):
                errors = errors.to(self._errors.device)
                self._reserve(int(rows.max()) + 1, errors)
                self._errors[rows] = errors
        self._fresh.zero_()
