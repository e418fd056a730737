"""The training step, the evaluation and the angles. It never asks which rule it runs."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from fa_runner.angles import alignment
from fa_runner.data.splits import Split
from fa_runner.ranks import average_over_ranks, rank, world_size
from fa_runner.streams import global_streams_restored, seed_global_streams, stream
from fa_runner.training.assembly import Assembly
from fa_runner.training.frozen import reuse_frozen_features

_EVALUATED_NUMBERS = 2**19  # inputs in one evaluation batch; larger ones fall out of the cache


@dataclass(frozen=True)
class Minibatch:
    inputs: Tensor
    targets: Tensor
    indices: Tensor
    share: float  # the weight of this rank's mean loss, which is not 1 if the ranks' parts differ


class Tally:
    """Sums that stay on the device until they are read."""

    def __init__(self, device: torch.device) -> None:
        self._loss = torch.zeros((), device=device)
        self._correct = torch.zeros((), dtype=torch.int64, device=device)
        self._samples = 0
        self._has_classes = False

    def add(self, output: Tensor, loss: Tensor, targets: Tensor) -> None:
        self._samples += len(targets)
        self._loss.add_(loss.detach(), alpha=len(targets))
        if not targets.is_floating_point():
            self._has_classes = True
            self._correct += (output.argmax(1) == targets).sum()

    def read(self, prefix: str) -> dict[str, float | None]:
        counts = self._loss.new_tensor([self._samples, self._has_classes], dtype=torch.float64)
        sums = torch.stack([self._loss.double(), self._correct.double(), *counts])
        average_over_ranks(sums)
        loss, correct, samples, has_classes = sums.tolist()
        accuracy = 100 * correct / samples if has_classes else None
        return {f"{prefix}/loss": loss / samples, f"{prefix}/accuracy": accuracy}


class Learner:
    def __init__(self, config: Mapping[str, Any], assembly: Assembly) -> None:
        self._config, self.parts = config, assembly
        self._bf16 = config["precision"] == "bf16"
        model, train = assembly.model, assembly.splits.train
        self._probe_indices = torch.randperm(len(train), generator=stream(config["seed"], "probe"))
        self._probe_indices = self._probe_indices[: max(2, config["batch_size"])]
        seed_global_streams(config["seed"], "probe")
        self._probe = next(train.batches([self._probe_indices]))

        began = time.perf_counter()
        with self._autocast():
            start, self.splits = reuse_frozen_features(assembly)
        self.seconds_on_features = time.perf_counter() - began
        self._start = (start,) if start else ()
        self._network: Any = model
        if world_size() > 1:
            unused = any(wire.signal == "not reached" for wire in assembly.rule.wiring)
            self._network = DistributedDataParallel(model, find_unused_parameters=unused)
        if config["compile"]:
            mode = "reduce-overhead" if config["cuda_graphs"] else None
            self._network = torch.compile(self._network, mode=mode, dynamic=False)
        self.batch_sizes = _batch_sizes(len(train), config["batch_size"], model)

    def batches(self, epoch: int) -> Iterator[Minibatch]:
        seed, train = self._config["seed"], self.splits.train
        seed_global_streams(seed, "epoch", epoch, rank())
        order = torch.randperm(len(train), generator=stream(seed, "order", epoch))
        mine = [batch[rank() :: world_size()] for batch in order.split(self.batch_sizes)]
        draws: list[Tensor] = []
        if augmentation := self.parts.augmentation:
            drawn = augmentation.draw(len(train), stream(seed, "augmentation", epoch))
            whole = drawn.to(self.parts.device).split(self.batch_sizes)
            draws = [batch[rank() :: world_size()] for batch in whole]
        pairs = train.batches(mine, augmentation, draws)
        for (inputs, targets), indices, size in zip(pairs, mine, self.batch_sizes, strict=True):
            yield Minibatch(inputs, targets, indices, len(indices) * world_size() / size)

    def step(self, batch: Minibatch, lr: float, tally: Tally) -> None:
        parts = self.parts
        for group in parts.optimizer.param_groups:
            group["lr"] = lr
            for parameter in group["params"]:
                parameter.grad = None
        parts.rule.set_targets(batch.targets, indices=batch.indices)
        parts.rule.loss_scale = batch.share
        with self._autocast():
            output = self._network(batch.inputs, *self._start)
        loss = parts.loss(output, batch.targets)
        (loss if batch.share == 1 else loss * batch.share).backward()
        tally.add(output.detach(), loss, batch.targets)
        if parts.kfac:
            parts.kfac.step()
        parts.optimizer.step()

    @torch.no_grad()
    def evaluate(self, split: Split, prefix: str) -> dict[str, float | None]:
        model, tally = self.parts.model, Tally(self.parts.device)
        if world_size() > 1:
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, 0)
        size = max(self._config["batch_size"], _EVALUATED_NUMBERS // self._probe[0][0].numel())
        if self.parts.device.type == "cpu" and any(
            isinstance(m, nn.Conv2d) for m in model.modules()
        ):
            size = self._config["batch_size"]
        positions = torch.arange(len(split)).split(size)[rank() :: world_size()]
        model.eval()
        for inputs, targets in split.batches(positions) if positions else ():
            with self._autocast():
                output = model(inputs, *self._start)
            tally.add(output, self.parts.loss(output, targets), targets)
        model.train()
        return tally.read(prefix)

    def angles(self) -> dict[str, dict[str, float | None]]:
        """Always on the same training batch and dropout mask, and in full precision."""
        parts = self.parts
        with global_streams_restored(parts.device):
            seed_global_streams(self._config["seed"], "probe")
            return alignment(
                parts.rule,
                parts.loss,
                *self._probe,
                indices=self._probe_indices,
                preconditioner=parts.kfac,
            )

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        parts = self.parts
        named = {"model": parts.model, "rule": parts.rule, "optimizer": parts.optimizer}
        return named | ({"kfac": parts.kfac} if parts.kfac else {})

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self._bf16:
            return contextlib.nullcontext()
        return torch.autocast(self.parts.device.type, torch.bfloat16)


def _batch_sizes(samples: int, batch_size: int, model: nn.Module) -> list[int]:
    """A last batch too short for every rank, or for batch statistics, joins the one before it."""
    least = world_size() * (2 if any(isinstance(m, _BatchNorm) for m in model.modules()) else 1)
    sizes = [batch_size] * (samples // batch_size)
    rest = samples % batch_size
    if sizes and rest < least:
        sizes[-1] += rest
        return sizes
    return [*sizes, rest]
