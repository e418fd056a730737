"""The direct rules: one vector goes to every tap through a matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fa_runner.hooks.context import Context
from fa_runner.hooks.families.tapped import TappedFamily, TapValue
from fa_runner.hooks.loss.loop_loss import LoopLoss
from fa_runner.hooks.padding import real_units
from fa_runner.layers import calls
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import DirectRule
from fa_runner.rules.feedback import Feedback


class DirectFamily(TappedFamily):
    rule: DirectRule

    def __init__(self, rule: DirectRule, context: Context) -> None:
        super().__init__(rule, context)
        self.reads_activities = rule.learns_feedback
        self._last = context.plan.feature_reader if rule.projects_features else None
        width = self._last.as_matrix(self._last.weight).shape[-1] if self._last else None
        drawn: dict[object, Feedback] = {}
        for tap in self.taps:
            key = tap.units if rule.share_feedback else tap
            if key not in drawn:
                like = context.reference.new_empty(width or self.readout.outputs, *tap.units)
                if tap.port.channels_last and not tap.sequence:
                    like = like.contiguous(memory_format=torch.channels_last)
                drawn[key] = context.draw(tap.name, like, rule)
            context.feedback[tap.name] = drawn[key]

    def learned_at(self, tap: Tap) -> list[Tensor]:
        return [self.context.feedback[tap.name].matrix] if self.rule.learns_feedback else []

    def gradients(self, error: Tensor, loss: LoopLoss, values: Sequence[TapValue]) -> list[Tensor]:
        rows = self.readout.rows(error)
        if self._last:
            rows = rows @ self._last.as_matrix(self._last.weight.detach())[0].to(rows.dtype)
        source = self.rule.source(rows, self.batch(loss))
        if (counted := loss.counted_rows()) is not None:
            source = source * counted
        source, signals, updates = calls.as_type(source, error.dtype), [], []
        for tap, shape, activity in values:
            real, vector = real_units(tap, shape, loss.given.mask), tap.fold(source)
            signal = self._send(tap, vector, shape)
            signals.append(signal if real is None else signal * real)
            if activity is not None and self.rule.learns_feedback:
                updates.append(tap.correlate(vector, activity if real is None else activity * real))
        return signals + updates

    def _send(self, tap: Tap, vector: Tensor, shape: torch.Size) -> Tensor:
        signal = self.context.feedback[tap.name].send(vector, lambda v, b: tap.project(v, b, shape))
        scale = self.rule.scale(tap.width)
        return signal if scale == 1 else signal * scale
