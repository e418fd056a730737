"""What is measured beside the training: held-out scores and angles."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fa_runner.angles import Angles, angle_tensors, in_degrees
from fa_runner.data.batches import Split, Splits
from fa_runner.errors import SetupError
from fa_runner.ranks import from_every_rank, replica, replicas
from fa_runner.schema import Settings
from fa_runner.store.format import PROJECTION, mean_angle
from fa_runner.streams import global_streams_restored, seed_global_streams, stream
from fa_runner.training.angle_samples import angle_samples
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.setup.memory import bytes_of
from fa_runner.training.tasks import Sums, Tally, batch_sums

# The largest activation of one evaluation batch. On a CPU, larger ones fall out of the cache.
_CPU_BYTES = 2**21
_GPU_BYTES = 2**26
_COMPARED_BYTES = 2**25  # of the gradients, in the check that a measurement repeats


class Measures:
    def __init__(self, settings: Settings, parts: Assembly) -> None:
        self.seed = settings.seed
        self.parts = parts
        train = parts.splits.train
        size = settings.batch_size
        order = torch.randperm(len(train), generator=stream(self.seed, "probe"))
        self.angle_samples, remark = self._angle_samples(settings)
        self.warnings = [remark] if remark and settings.alignment.every else []
        self._loss_indices = order[: max(2, size)]
        self._probe_indices = order[: max(2, self.angle_samples)]
        self.probe = self._training_batch(self._probe_indices)
        room = _CPU_BYTES if parts.device.type == "cpu" else _GPU_BYTES
        self.least_batch_size = size
        self.batch_size = max(size, room // parts.activations.largest)

    def scores(self, splits: Splits) -> dict[str, float | None]:
        if replicas() > 1:
            for buffer in self.parts.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        with self.evaluating():
            found = [self._evaluate(split, name) for name, split in splits.held_out.items()]
        return {key: value for scores in found for key, value in scores.items()}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        rule = self.parts.rule
        runs_users_code = rule.traits.has_own_prediction and rule.traits.has_users_rule
        self.parts.model.eval()
        try:
            with torch.no_grad(), rule.state.preserved() if runs_users_code else nullcontext():
                yield
        finally:
            self.parts.model.train()

    def sums(self, inputs: Tensor, targets: Tensor, kept: list[Any] | None = None) -> Sums:
        """Of one held-out batch. `kept` collects what a user's own metric needs."""
        parts = self.parts
        task = self.parts.task
        with parts.autocast():
            output = parts.rule.predict(parts.arguments(inputs))
        if task.own_metric and kept is not None:
            kept.append(task.for_own_metric(output.float().cpu(), targets.cpu()))
        return batch_sums(task, output, task.held_out_loss(output, targets), targets)

    def probe_loss(self) -> Tensor:
        """On a fixed training batch, however many samples the angles have."""
        parts = self.parts
        inputs, targets = self.probe
        if len(self._loss_indices) != len(self._probe_indices):
            inputs, targets = self._training_batch(self._loss_indices)
        with (
            parts.rule.state.preserved(),
            global_streams_restored(parts.device),
            self.evaluating(),
        ):
            return self._loss_on(inputs, targets)

    def angles(self) -> Angles:
        """Always on the same training batch and dropout mask, and in full precision."""
        with global_streams_restored(self.parts.device):
            seed_global_streams(self.seed, "probe")
            return in_degrees(self.angle_tensors(*self.probe))

    def angle_tensors(self, x: Tensor, y: Tensor) -> dict[str, dict[str, Tensor | None]]:
        rule = self.parts.rule
        task = self.parts.task
        rule.loss_scale = 1.0
        mask = task.mask(x, y)
        return angle_tensors(rule, task.loss, x, y, self._probe_indices, mask, self.parts.kfac)

    def _angle_samples(self, settings: Settings) -> tuple[int, str | None]:
        return angle_samples(settings, self.parts)

    def _loss_on(self, inputs: Tensor, targets: Tensor) -> Tensor:
        parts = self.parts
        with parts.autocast():
            return parts.task.loss(parts.rule.predict(parts.arguments(inputs)), targets)

    def _training_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        seed_global_streams(self.seed, "probe")
        return next(self.parts.splits.train.batches([indices]))

    def _evaluate(self, split: Split, prefix: str) -> dict[str, float | None]:
        positions = split.by_length().split(self.batch_size)[replica() :: replicas()]
        tally = Tally(self.parts.task)
        kept = list[Any]()
        for sums in self._sums_of(split, positions, kept):
            tally.add(sums)
        return tally.read(prefix) | self._own_metric(kept, prefix)

    def _sums_of(
        self, split: Split, positions: Sequence[Tensor], kept: list[Any]
    ) -> Iterator[Sums]:
        for inputs, targets in split.batches(positions) if positions else ():
            yield self.sums(inputs, targets, kept)

    def _own_metric(self, kept: list[tuple[Tensor, Tensor]], prefix: str) -> dict[str, float]:
        task = self.parts.task
        if not task.own_metric:
            return {}
        pairs = [pair for part in from_every_rank(kept) for pair in part]
        output, targets = (torch.cat(side) for side in zip(*pairs, strict=True))
        value = math.nan  # for a run that has diverged, which is not the metric's to report
        if output.isfinite().all():
            value = task.own_metric(output, targets, task.predictions(output))
        return {f"{prefix}/{task.own_metric.metric.name}": value}


def as_logged(angles: Angles, output_layers: list[str]) -> dict[str, Any]:
    kinds = next(iter(angles.values()), {})
    names = {kind: kind if kind == PROJECTION else f"angle/{kind}" for kind in kinds}
    record: dict[str, Any] = {}
    for layer, found in angles.items():
        record |= {f"{names[kind]}/{layer}": value for kind, value in found.items()}
    means = {f"mean_{names[kind]}": mean_angle(angles, output_layers, kind) for kind in kinds}
    return record | means


def require_measurable(parts: Assembly) -> None:
    """Raises if a measurement moves a user's rule in a way that the hooks cannot undo."""
    if not parts.rule.traits.has_users_rule or parts.stage:  # whose check has repeated it
        return
    try:
        if _repeats(parts):
            return
        with parts.rule.paused():
            if not _repeats(parts):  # so it is the model or the loss that varies
                return
    except SetupError:
        raise
    except Exception:  # this is the CPU. If the pass itself is at fault, the first step will say so
        return
    raise SetupError(
        f"{parts.rule.name} gives other gradients when a measurement is repeated, so the angles "
        "and the cost would change its training. Keep its state in its own attributes, and not in "
        "a global or a file; and draw from generators that are seeded."
    )


def _repeats(parts: Assembly) -> bool:
    """Whether two measurements on one batch give the same gradients."""
    train = parts.splits.train
    task = parts.task
    weights: list[Tensor] = [p for p in parts.model.parameters() if p.requires_grad]
    indices = torch.arange(min(4, len(train)))
    with global_streams_restored(parts.device):
        x, y = next(train.batches([indices]))
    stride = math.ceil(bytes_of(weights) / _COMPARED_BYTES)

    def measured() -> dict[Tensor, Tensor]:
        found: dict[Tensor, Tensor] = {}

        def keep_a_part(weight: Tensor, gradient: Tensor) -> None:
            found[weight] = gradient.to_dense().flatten()[::stride] + found.get(weight, 0)

        with parts.rule.passes.probing(weights, use_up=keep_a_part):
            parts.rule.backward(task.loss, x, y, indices, mask=task.mask(x, y))
        return found

    first = measured()
    second = measured()
    if first.keys() != second.keys():
        return False
    return not any((first[w] - second[w]).norm() > 1e-5 * first[w].norm() + 1e-7 for w in first)
