from typing import Any

import torch
from torch import Tensor

from fa_runner.errors import require_choice
from fa_runner.ranks import from_every_rank, replicas
from fa_runner.rules.base import Batch, DirectRule

_SET_LOSS = "give F3 loss='ce', 'bce' or 'mse' (fa-run: +mode.loss=ce)"


class F3(DirectRule):
    """Feed-forward with delayed feedback (Flügel et al. 2023): h receives e′B.

    e′ is the error that each sample had when it was last seen, and at first that of a zero
    output under the loop's loss, or under the kind that `loss` names.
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
        self._is_whole = False  # every sample has its row, so the store stays where it is

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        assert batch.indices is not None
        if not self._is_whole:
            self._grow(int(batch.indices.max()) + 1, error)
        indices = batch.indices.to(error.device, non_blocking=True)
        stored = self._errors[indices]
        kind = self.loss or batch.loss.kind(_SET_LOSS)
        delayed = torch.where(stored.isnan(), batch.loss.error_of_zero_output(kind), stored)
        if not batch.probing:
            own = batch.per_sample(error.to(stored.dtype))
            weights = batch.weights
            own.nan_to_num_(torch.nan, torch.nan, torch.nan)  # an overflow tells nothing
            if isinstance(weights, Tensor):  # nor does an ignored row
                own = torch.where(weights == 0, stored, own)
            self._errors[indices] = own
            if replicas() > 1:
                self._fresh.index_fill_(0, indices, True)
        return delayed * batch.weights

    def working_memory(self, samples: int, outputs: int, layers: Any) -> dict[str, int]:
        """The store is copied as it grows."""
        return {"F3's stored errors": 2 * 4 * samples * outputs}

    def reserve(self, samples: int, error: Tensor) -> None:
        self._grow(samples, error)
        self._is_whole = True

    def tensors(self) -> list[Tensor]:
        return [self._errors] * self._is_whole

    def _grow(self, samples: int, like: Tensor) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self._errors = self._errors.to(like.device, dtype)
        self._fresh = self._fresh.to(like.device)
        missing = samples - len(self._errors)
        if missing > 0:
            unseen = self._errors.new_full((missing, *like.shape[1:]), torch.nan)
            self._errors = torch.cat([self._errors, unseen])
            self._fresh = torch.cat([self._fresh, self._fresh.new_zeros(missing)])

    def state_dict(self) -> dict[str, Tensor]:
        return {"errors": self._errors}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self._is_whole:
            saved = state["errors"].clone().view(-1, *self._errors.shape[1:])
            self._errors.fill_(torch.nan)[: len(saved)] = saved
            return
        self._errors = state["errors"].clone()
        if len(self._fresh) < len(self._errors):
            self._fresh = self._errors.new_zeros(len(self._errors), dtype=torch.bool)
        self._fresh = self._fresh[: len(self._errors)]

    def synchronize(self) -> None:
        if replicas() == 1:
            return
        indices = self._fresh.nonzero()[:, 0]
        for rows, errors in from_every_rank((indices.cpu(), self._errors[indices].cpu())):
            if len(rows):
                errors = errors.to(self._errors.device)
                self._grow(int(rows.max()) + 1, errors)
                self._errors[rows] = errors
        self._fresh.zero_()
