"""One training step: the batch that it gets, its gradients and its update."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fa_runner.data.batches import Split
from fa_runner.ranks import replica, replicas
from fa_runner.schema import Settings
from fa_runner.streams import seed_global_streams, stream
from fa_runner.torch_compat import BatchNorm, keep_compiled_graphs_reusable
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.tasks import Sums, batch_sums


class StepInput(NamedTuple):
    inputs: Tensor
    targets: Tensor
    indices: Tensor
    lr: float
    share: float  # the weight of this rank's mean loss, which is not 1 if the ranks' parts differ


class Batches:
    def __init__(self, settings: Settings, parts: Assembly, train: Split) -> None:
        self._settings = settings
        self._parts = parts
        self._train = train
        self.sizes = _sizes(len(train), settings.batch_size, smallest_batch(parts.model))
        self.total = settings.epochs * len(self.sizes)

    def of_epoch(self, epoch: int) -> Iterator[StepInput]:
        """This epoch's batches. Starting it seeds the global streams, from which dropout draws."""
        seed = self._settings.seed
        parts = self._parts
        train = self._train
        seed_global_streams(seed, "epoch", epoch, replica())
        mine = self._mine(torch.randperm(len(train), generator=stream(seed, "order", epoch)))
        draws: list[Tensor] = []
        if augmentation := parts.augmentation:
            drawn = augmentation.draw(len(train), stream(seed, "augmentation", epoch))
            draws = self._mine(drawn.to(parts.device))
        batches = zip(train.batches(mine, augmentation, draws), mine, self.sizes, strict=True)
        ranks = replicas()
        rate = self._settings.lr
        for step, ((inputs, targets), indices, size) in enumerate(batches, epoch * len(self.sizes)):
            lr = rate * parts.schedule(step / self.total)
            yield StepInput(inputs, targets, indices, lr, indices.shape[0] * ranks / size)

    def examples(self) -> list[StepInput]:
        """One batch of each size, for recording. They lie in memory as real ones do."""
        ranks = replicas()
        rows = [torch.arange(size)[replica() :: ranks] for size in dict.fromkeys(self.sizes)]
        return [StepInput(*next(self._train.batches([own])), own, 0.0, 1.0) for own in rows]

    def _mine(self, rows: Tensor) -> list[Tensor]:
        batches = rows.split(self.sizes)
        return [b[replica() :: replicas()] for b in batches] if replicas() > 1 else list(batches)


def smallest_batch(model: nn.Module) -> int:
    """Every replica needs a sample, and two for batch statistics."""
    return replicas() * (2 if any(isinstance(m, BatchNorm) for m in model.modules()) else 1)


def _sizes(samples: int, batch_size: int, least: int) -> list[int]:
    """A last batch that is too short joins the one before it."""
    sizes = [batch_size] * (samples // batch_size)
    rest = samples % batch_size
    if sizes and rest < least:
        sizes[-1] += rest
        return sizes
    return [*sizes, rest]


class Step:
    def __init__(self, settings: Settings, parts: Assembly) -> None:
        self.parts = parts
        self.lr = settings.lr
        self._clip_norm = settings.clip_norm
        self._weights = list(parts.model.parameters())
        self._network: Any = None
        if replicas() > 1 and parts.rule.traits.suits_wrappers:
            unused = parts.rule.traits.has_unreached_layers
            self._network = DistributedDataParallel(parts.model, find_unused_parameters=unused)

    def __call__(self, batch: StepInput) -> Sums:
        parts = self.parts
        self.set_rate(batch.lr)
        with parts.streams.of_step(parts.device) if parts.streams else nullcontext():
            sums = self.gradients(batch, parts.optimizer if parts.steps_in_place else None)
        if not parts.steps_in_place:
            parts.optimizer.step()
        return sums

    def set_rate(self, lr: float) -> None:
        for group in self.parts.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1)

    def gradients(self, batch: StepInput, optimizer: torch.optim.Optimizer | None = None) -> Sums:
        """Fills each `.grad` with what the optimizer is to follow, or has one step at once."""
        parts = self.parts
        task = self.parts.task
        share = batch.share
        self.clear_gradients()
        parts.rule.loss_scale = share
        loss_fn = task.loss if share == 1 else lambda output, y: task.loss(output, y) * share
        with parts.autocast():
            inputs = parts.arguments(batch.inputs)
            mask = task.mask(batch.inputs, batch.targets)
            output, loss = parts.rule.backward(
                loss_fn,
                inputs,
                batch.targets,
                batch.indices,
                mask=mask,
                through=self._network,
                optimizer=optimizer,
            )
        if parts.kfac:
            parts.kfac.step()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._weights, self._clip_norm)
        if parts.stage and not parts.stage.is_last:  # which has no output
            return {}
        sums = batch_sums(task, output, loss if share == 1 else loss / share, batch.targets)
        for name, value in parts.rule.logged.items():
            sums |= {f"rule/{name}": value, f"steps/rule/{name}": 1}
        return sums

    def clear_gradients(self) -> None:
        for group in self.parts.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def compile_model(self) -> bool:
        """For a step that cannot be compiled whole. False if not even this can be done."""
        traits = self.parts.rule.traits
        if traits.recomputes_blocks or not traits.suits_wrappers:
            return False
        torch.compiler.reset()  # or the models of a sweep would use up its cache
        keep_compiled_graphs_reusable()
        network = self.parts.model if self._network is None else self._network
        # Inductor's own random numbers would be other dropout masks than the plain step has.
        self._network = torch.compile(network, dynamic=False, options={"fallback_random": True})
        return True
