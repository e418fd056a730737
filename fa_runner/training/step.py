"""One training step, as a function of tensors. It never asks which rule or task it serves."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fa_runner.config.settings import Settings
from fa_runner.ranks import world_size
from fa_runner.torch_compat import keep_compiled_graphs_reusable
from fa_runner.training.assembly import Assembly
from fa_runner.training.batches import StepInput
from fa_runner.training.tally import Sums, batch_sums


class Step:
    def __init__(self, settings: Settings, parts: Assembly) -> None:
        self.parts, self.lr, self._clip_norm = parts, settings.lr, settings.clip_norm
        self._weights = list(parts.model.parameters())
        self._network: Any = None
        if world_size() > 1 and parts.rule.suits_wrappers:
            unused = parts.rule.has_unreached_layers
            self._network = DistributedDataParallel(parts.model, find_unused_parameters=unused)

    def __call__(self, batch: StepInput) -> Sums:
        sums = self.gradients(batch)
        self.update(batch.lr)
        return sums

    def update(self, lr: float) -> None:
        for group in self.parts.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1)
        self.parts.optimizer.step()

    def gradients(self, batch: StepInput) -> Sums:
        """Fills each `.grad` with what the optimizer is to follow."""
        parts, task, share = self.parts, self.parts.task, batch.share
        self.clear_gradients()
        parts.rule.loss_scale = share
        loss_fn = task.loss if share == 1 else lambda output, y: task.loss(output, y) * share
        with parts.autocast():
            output, loss = parts.rule.backward(
                loss_fn,
                parts.arguments(batch.inputs),
                batch.targets,
                batch.indices,
                mask=task.mask(batch.targets),
                through=self._network,
            )
        if parts.kfac:
            parts.kfac.step()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._weights, self._clip_norm)
        return batch_sums(task, output, loss if share == 1 else loss / share, batch.targets)

    def clear_gradients(self) -> None:
        for group in self.parts.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def compile_model(self) -> bool:
        """For a step that cannot be compiled whole. False if not even this can be done."""
        if not self.parts.rule.suits_wrappers:
            return False
        torch.compiler.reset()  # or the models of a sweep would use up its cache
        keep_compiled_graphs_reusable()
        network = self.parts.model if self._network is None else self._network
        # Inductor's own random numbers would be other dropout masks than the plain step has.
        self._network = torch.compile(network, dynamic=False, options={"fallback_random": True})
        return True
