"""A rule in Lightning's `Trainer`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.attached import AttachedRule, require_attached

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError(
        "LightningCallback needs lightning: install the extra `lightning`."
    ) from error


def _from_pair(batch: Any) -> Tensor:
    if isinstance(batch, Mapping) and "labels" in batch:
        return batch["labels"]
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[1]
    raise ValueError(
        "The batch is no (inputs, targets) pair and has no 'labels'. Say where its targets are, "
        "as in LightningCallback(rule, targets=lambda batch: batch[1])."
    )


class LightningCallback(Callback):
    """Gives the rule each batch's targets, and checkpoints it.

    `targets`, `indices` and `mask` are functions of a batch, for `rule.set_targets`.
    """

    def __init__(
        self,
        rule: AttachedRule,
        *,
        targets: Callable[[Any], Tensor] = _from_pair,
        indices: Callable[[Any], Tensor] | None = None,
        mask: Callable[[Any], Tensor] | None = None,
    ) -> None:
        require_attached(rule, "LightningCallback")
        self._rule = rule
        self._targets = targets
        self._indices = indices
        self._mask = mask

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = 1 / trainer.accumulate_grad_batches
        self._rule.loop.set_trainer_scale(
            scaler.scale(torch.full((), scale, device=pl_module.device)) if scaler else scale
        )
        indices, mask = (part(batch) if part else None for part in (self._indices, self._mask))
        # An optimizer such as L-BFGS calls training_step several times for one batch.
        self._rule.loop.keep_targets(self._targets(batch), indices, mask)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *others: Any) -> None:
        self._rule.loop.drop_targets()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._rule.loop.drop_targets()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._rule.synchronize()

    def state_dict(self) -> dict[str, Tensor]:
        return self._rule.state_dict()

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self._rule.load_state_dict(state_dict)
