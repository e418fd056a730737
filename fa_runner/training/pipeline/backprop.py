"""Backprop in a pipeline, on PyTorch's 1F1B schedule. Each rank reads the batches itself.

The schedule needs tensors of one known size. So a stage passes its activation on as a row that is
filled up to the size of the largest micro-batch's, and each shape of batch gets a schedule.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

from fa_runner.errors import SetupError
from fa_runner.graph.dataflow import Port
from fa_runner.hooks.stage import Stage
from fa_runner.layers import calls
from fa_runner.ranks import rank, world_size
from fa_runner.schema import Settings
from fa_runner.training.pipeline.link import Traffic
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.step import Step, StepInput, smallest_batch
from fa_runner.training.tasks import Sums, Tally, Task, batch_sums

_KEPT_SCHEDULES = 2  # each holds a batch's activations: one for the usual batch, and the last


class BackpropStep(Step):
    def __init__(self, settings: Settings, parts: Assembly, stage: Stage, traffic: Traffic) -> None:
        super().__init__(settings, parts)
        assert settings.micro_batches is not None
        self._stage = stage
        self._traffic = traffic
        self._count = settings.micro_batches
        self._least = smallest_batch(parts.model)
        self._ends: dict[torch.Size, tuple[Tensor, Tensor]] = {}  # by the shape of the inputs
        self._schedule_for = functools.lru_cache(_KEPT_SCHEDULES)(self._new_schedule)

    def gradients(self, batch: StepInput, optimizer: torch.optim.Optimizer | None = None) -> Sums:
        self.clear_gradients()
        count = min(self._count, len(batch.targets) // self._least)
        inputs = batch.inputs.tensor_split(count)
        self._inputs = iter(inputs)
        self._loss = _DividedLoss(self.parts.task, batch.targets, count)
        if world_size() == 1:
            for _ in inputs:
                self._forward(torch.empty(0), torch.empty(0)).backward()
        else:
            self._run_schedule(inputs[0])
        return self._loss.sums() if self._stage.is_last else {}

    def _run_schedule(self, largest: Tensor) -> None:
        if largest.shape not in self._ends:
            self._ends[largest.shape] = self._find_ends(largest)
        incoming, outgoing = self._ends[largest.shape]
        schedule = self._schedule_for(largest.shape)
        places = torch.zeros(self._count, device=self.parts.device)  # it splits these for us
        try:
            with self._traffic.waiting():
                schedule.step(*([places] if self._stage.is_first else []), target=places)
        except RuntimeError as error:
            raise error.__cause__ or error from None  # which says more than "failed to run"
        self._traffic.bytes_up += 0 if self._stage.is_last else self._count * outgoing.nbytes
        self._traffic.bytes_down += 0 if self._stage.is_first else self._count * incoming.nbytes

    @torch.no_grad()
    def _find_ends(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """What the stage takes and gives for a micro-batch, as rows on the meta device."""
        taken = [torch.zeros(1)]

        def imagine(like: Tensor) -> Tensor:
            taken.append(torch.zeros_like(like))
            return taken[-1]

        parts = self.parts
        with (
            calls.untouched(parts.model),
            parts.autocast(),
            self._stage.exchanging(imagine) as given,
        ):
            self._stage(inputs)
        ends = taken[-1], given[0] if given else torch.zeros(1)
        incoming, outgoing = (torch.empty(it.numel(), dtype=it.dtype, device="meta") for it in ends)
        return incoming.requires_grad_(not self._stage.is_first), outgoing.requires_grad_()

    def _new_schedule(self, shape: torch.Size) -> Schedule1F1B:
        incoming, outgoing = self._ends[shape]
        module = _AsModule(functools.partial(self._forward, outgoing))
        timed = _TimedStage(module, rank(), world_size(), self.parts.device, incoming, outgoing)
        timed.traffic = self._traffic
        return Schedule1F1B(timed, self._count, lambda loss, _: loss.sum(), scale_grads=False)

    def _forward(self, outgoing: Tensor, incoming: Tensor) -> Tensor:
        """Of the next micro-batch. The last stage gives its share of the batch's loss."""
        stage = self._stage
        if (inputs := next(self._inputs, None)) is None:  # a short batch has too few samples
            nothing = torch.zeros_like(outgoing, device=incoming.device)
            return (nothing + incoming[:0].sum()).requires_grad_()
        receive = functools.partial(_from_row, incoming, stage.cut_below)
        with self.parts.autocast(), stage.exchanging(receive) as given:
            output = stage(inputs)
            if stage.is_last:
                return self._loss.share_of_next(output).float().view(1)
        row = _in_memory_order(given[0], stage.cut_above).flatten()
        row = F.pad(row, (0, len(outgoing) - len(row))) if len(row) < len(outgoing) else row
        return row.requires_grad_()  # a stage may be frozen


class _DividedLoss:
    """One batch's loss, as a weighted sum of its micro-batches' losses."""

    def __init__(self, task: Task, targets: Tensor, count: int) -> None:
        self._task = task
        self._targets = targets
        self._each = targets.tensor_split(count)
        self._factors: list[Any] = []
        self._outputs: list[Tensor] = []  # only under a user's own loss
        self._shares: list[Tensor] = []
        self._tally = Tally(task)

    def share_of_next(self, output: Tensor) -> Tensor:
        task = self._task
        place = len(self._shares)
        targets = self._each[place]
        self._factors = self._factors or self._find_factors(output)
        share = task.loss(output, targets) * self._factors[place]
        if task.own_loss:
            self._outputs.append(output.detach())
            share = share if self._factors[place] else output.sum() * 0  # it may be 0 / 0
        self._shares.append(share.detach())
        self._tally.add(batch_sums(task, output, share.detach(), targets))
        return share

    def sums(self) -> Sums:
        loss = torch.stack(self._shares).sum()
        if self._outputs:
            whole = self._task.loss(torch.cat(self._outputs), self._targets)
            if (whole - loss).abs() > 1e-3 * whole.abs() + 1e-6:
                raise SetupError(
                    "This loss is no weighted sum over the samples, so BP cannot divide a batch "
                    "into micro-batches. Use parallel=data for it."
                )
        return self._tally.totals | {"loss": loss}

    def _find_factors(self, like: Tensor) -> list[Any]:
        """A user's loss may weigh the classes, so it is asked about a made-up output."""
        task = self._task
        if not task.own_loss:
            rows = torch.as_tensor(task.rows(self._targets)).clamp(min=1)
            return [task.rows(targets) / rows for targets in self._each]
        shape = torch.Size((len(self._targets), *like.shape[1:]))
        output = torch.arange(shape.numel(), device=like.device).view(shape).cos() * 0.4 + 0.5
        (whole,) = torch.autograd.grad(task.loss(output.requires_grad_(), self._targets), output)
        factors = []
        count = len(self._each)
        for part, wanted, targets in zip(
            output.tensor_split(count), whole.tensor_split(count), self._each, strict=True
        ):
            (own,) = torch.autograd.grad(task.loss(part, targets), part)
            factors.append(float(((wanted * own).sum() / own.square().sum()).nan_to_num(0.0)))
        return factors


class _AsModule(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class _TimedStage(PipelineStage):
    traffic: Traffic

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self.traffic.working():
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self.traffic.working():
            return super().backward_one_chunk(*args, **kwargs)


def _in_memory_order(tensor: Tensor, cut: Port | None) -> Tensor:
    return tensor.movedim(1, -1) if cut and cut.channels_last else tensor


def _from_row(row: Tensor, cut: Port | None, like: Tensor) -> Tensor:
    """A copy, since the model may change it in place."""
    tensor = row[: like.numel()].view(_in_memory_order(like, cut).shape).clone()
    return tensor.movedim(-1, 1) if cut and cut.channels_last else tensor
