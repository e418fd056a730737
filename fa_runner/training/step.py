"""One training step, as a function of tensors. It never asks which rule or task it serves."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fa_runner.config.settings import Settings
from fa_runner.ranks import world_size
from fa_runner.training.assembly import Assembly
from fa_runner.training.batches import StepInput
from fa_runner.training.tally import Sums, batch_sums


class Step:
    def __init__(self, settings: Settings, parts: Assembly) -> None:
        self.parts, self._clip_norm = parts, settings.clip_norm
        self._weights = list(parts.model.parameters())
        self._network: Any = None
        if parts.rule.suits_wrappers:
            if world_size() > 1:
                unused = parts.rule.has_unreached_layers
                self._network = DistributedDataParallel(parts.model, find_unused_parameters=unused)
            if settings.compile:
                mode = "reduce-overhead" if settings.cuda_graphs else None
                network = parts.model if self._network is None else self._network
                self._network = torch.compile(network, mode=mode, dynamic=False)

    def __call__(self, batch: StepInput) -> Sums:
        parts = self.parts
        for group in parts.optimizer.param_groups:
            group["lr"] = batch.lr * group.get("lr_scale", 1)
            for parameter in group["params"]:
                parameter.grad = None
        sums = self.gradients(batch.inputs, batch.targets, batch.indices, batch.share)
        if parts.kfac:
            parts.kfac.step()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._weights, self._clip_norm)
        parts.optimizer.step()
        return sums

    def gradients(self, inputs: Tensor, targets: Tensor, indices: Tensor, share: float) -> Sums:
        parts, task = self.parts, self.parts.task
        parts.rule.loss_scale = share
        loss_fn = task.loss if share == 1 else lambda output, y: task.loss(output, y) * share
        with parts.autocast():
            output, loss = parts.rule.backward(
                loss_fn,
                parts.arguments(inputs),
                targets,
                indices,
                mask=task.mask(targets),
                through=self._network,
            )
        return batch_sums(task, output, loss if share == 1 else loss / share, targets)
