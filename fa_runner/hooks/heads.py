"""The rules that work out each tap's signal themselves, and the heads that they own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError
from fa_runner.hooks.padding import real_units
from fa_runner.hooks.passes import Given
from fa_runner.hooks.path import Board, Stateful
from fa_runner.hooks.tapped import Arrival, TappedPath
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import Batch
from fa_runner.rules.feedback import Channel
from fa_runner.rules.tap_rule import Site, TapRule, Visit
from fa_runner.streams import derive_seed, global_streams_restored


class HeadPath(TappedPath):
    rule: TapRule
    reads_activities = True

    def __init__(self, rule: TapRule, board: Board) -> None:
        super().__init__(rule, board)
        self.sites = [Site(tap.name, tap.units, self.readout.outputs) for tap in self.taps]
        self._channels = {t.name: Channel(t.name, rule.limits, board.seed) for t in self.taps}
        self._heads: dict[str, nn.Module] = {}
        for tap, site in zip(self.taps, self.sites, strict=True):
            if self.readout.per_position and not tap.aligned:
                raise SetupError(
                    f"{rule.name} needs a target for each row of tap '{tap.name}', which lacks "
                    "the output's positions. Choose other taps with taps=[...]."
                )
            with global_streams_restored(board.reference.device), torch.device("cpu"):
                torch.manual_seed(derive_seed(board.seed, "head", tap.name))
                if (head := rule.head(site)) is not None:
                    self._heads[tap.name] = head
        self._learned = {
            name: [parameter for parameter in head.parameters() if parameter.requires_grad]
            for name, head in self._heads.items()
        }
        self._placed: tuple[torch.device, torch.dtype] | None = None
        self.follow_model()

    def follow_model(self) -> None:
        place = self.board.reference.device, self.board.reference.dtype
        if place != self._placed:
            self._placed = place
            for name, head in self._heads.items():
                head.to(*place)
                self._learned[name] = [p for p in head.parameters() if p.requires_grad]

    def parameters(self) -> dict[str, nn.Parameter]:
        heads = self._heads.items()
        named = {f"{tap}/{k}": p for tap, head in heads for k, p in head.named_parameters()}
        return {name: parameter for name, parameter in named.items() if parameter.requires_grad}

    def tensors(self) -> list[Tensor]:
        return [t for head in self._heads.values() for t in (*head.parameters(), *head.buffers())]

    def stateful(self) -> dict[str, Stateful]:
        heads = {f"head at {name}": _HeadState(head) for name, head in self._heads.items()}
        channels = {f"noise at {name}": channel for name, channel in self._channels.items()}
        return {**super().stateful(), **heads, **channels}

    def learned_at(self, tap: Tap) -> list[Any]:
        return self._learned.get(tap.name, [])

    def gradients(self, error: Tensor, given: Given, arrivals: Sequence[Arrival]) -> list[Any]:
        batch, signals, updates = self.batch(error, given), [], []
        for tap, _, activity in arrivals:
            assert activity is not None
            rows = _Rows(tap, activity, given.mask)
            with torch.enable_grad():
                signal, *learned = self._teach(tap, self._visit_of(rows, error, given, batch))
            signals.append(None if signal is None else rows.as_tapped(signal))
            updates += learned
        return signals + updates

    def _teach(self, tap: Tap, visit: Visit) -> list[Tensor | None]:
        signal, objective = self.rule.signal(visit), self.rule.objective(visit)
        learned = self.learned_at(tap)
        wanted = [visit.activity, *learned] if signal is None else learned
        found: list[Tensor | None] = [None] * len(wanted)
        if objective is not None and wanted:
            scaled = objective * self.state.loss_scale
            found = list(torch.autograd.grad(scaled, wanted, allow_unused=True))
        return found if signal is None else [signal.detach(), *found]

    def _visit_of(self, rows: "_Rows", error: Tensor, given: Given, batch: Batch) -> Visit:
        name, dtype = rows.tap.name, self.board.reference.dtype
        if batch.targets is not None:
            batch = replace(batch, targets=rows.spread(batch.targets).to(dtype))

        def task_loss(logits: Tensor) -> Tensor:
            assert given.targets is not None
            targets = given.targets.to(logits.device)
            if not rows.tap.aligned:
                logits, targets = logits.view(-1, *error.shape[1:]), rows.spread(targets)
            elif rows.kept is None:
                logits = logits.view(error.shape)
            else:
                logits, targets = logits[None], rows.spread(targets)[None]
            return self._task_loss(logits, targets, given)

        activity = rows.activity.to(dtype).detach().requires_grad_()
        errors = rows.spread(self.readout.rows(error)).to(dtype)
        head, channel = self._heads.get(name), self._channels[name]
        return Visit(name, activity, head, errors, batch, task_loss, channel)

    def _task_loss(self, logits: Tensor, targets: Tensor, given: Given) -> Tensor:
        if self.rule.head_loss:
            return self.rule.head_loss(logits, targets)
        if given.loss_fn and not self.readout.module:  # so it takes the logits
            return given.loss_fn(logits, targets) / self.state.loss_scale
        if not self.readout.is_labels(targets):
            return F.mse_loss(logits, targets.reshape(logits.shape).to(logits.dtype))
        logits = logits.movedim(-1, 1) if self.readout.per_position else logits
        return F.cross_entropy(logits, targets.clamp(min=-1), ignore_index=-1)

    # A rule differentiates within the backward pass, which the compiler cannot follow.
    _join = torch.compiler.disable(TappedPath._join)


class _Rows:
    """A tapped tensor as rows: one for each sample, or for each real position of a sequence."""

    def __init__(self, tap: Tap, tapped: Tensor, mask: Tensor | None) -> None:
        self.tap, self._tapped, self.kept = tap, tapped, None
        self._real = real_units(tap, tapped.shape, mask)
        if not tap.sequence:
            self.activity = tapped if self._real is None else tapped * self._real
            return
        self._shape = tapped.movedim(tap.batch_axis, 0).shape
        self.activity = tapped.movedim(tap.batch_axis, 0).flatten(0, -2)
        if self._real is not None:
            self.kept = self._real.movedim(tap.batch_axis, 0).flatten()
            self.activity = self.activity[self.kept]

    def spread(self, values: Tensor) -> Tensor:
        """From the output's rows to these."""
        if not self.tap.sequence:
            return values
        if self.tap.aligned:
            values = values.flatten(0, len(self._shape) - 2)
        else:
            values = values.repeat_interleave(self._shape[1:-1].numel(), 0)
        return values if self.kept is None else values[self.kept]

    def as_tapped(self, signal: Tensor) -> Tensor:
        if self.kept is not None:
            signal = signal.new_zeros(len(self.kept), signal.shape[1]).index_put(
                (self.kept,), signal
            )
        elif self._real is not None:
            signal = signal * self._real
        if self.tap.sequence:
            return (
                signal.reshape(self._shape).movedim(0, self.tap.batch_axis).to(self._tapped.dtype)
            )
        # The backward kernels are far slower on mixed layouts.
        alike = (signal.stride(), signal.dtype) == (self._tapped.stride(), self._tapped.dtype)
        return signal if alike else torch.empty_like(self._tapped).copy_(signal)


class _HeadState:
    def __init__(self, head: nn.Module) -> None:
        self.state_dict = head.state_dict

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        # Through `data`, since a graph that waits for its backward pass may hold them.
        for key, tensor in self.state_dict().items():
            if state[key].shape != tensor.shape:
                raise SetupError(
                    f"The saved head's {key} has another shape. It is of another model."
                )
            tensor.data.copy_(state[key])
