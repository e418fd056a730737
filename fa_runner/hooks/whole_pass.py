"""The rules that make the passes themselves, and the view of the model that they are given."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.hooks.heads import HeadPath
from fa_runner.hooks.padding import attention_mask, real_units
from fa_runner.hooks.passes import NOTHING, Given
from fa_runner.hooks.path import Board
from fa_runner.hooks.recorder import Recorder
from fa_runner.hooks.refusals import refusing
from fa_runner.hooks.tangents import carrying_tangents
from fa_runner.layers import calls
from fa_runner.rules.base import Batch
from fa_runner.rules.feedback import Feedback
from fa_runner.rules.pass_rule import AtTap, PassRule, Trace


class WholePassPath(HeadPath):
    rule: PassRule

    def __init__(self, rule: PassRule, board: Board) -> None:
        super().__init__(rule, board)
        if stepped := [tap.name for tap in self.taps if tap.over_time]:
            raise SetupError(f"{rule.name} cannot serve '{stepped[0]}', a tap at every step.")
        inputs = [node for node in board.plan.flow.nodes if node.is_model_input]
        has_one = len(inputs) == 1 and not self.readout.per_position
        self.input_shape = inputs[0].shape[1:] if has_one else None
        self.recorder = Recorder(self)
        rule.prepare(_Network(self, calls.caller(board.model), NOTHING))

    def install(self) -> list[Any]:
        return [*self.recorder.install_before(), *super().install(), *self.recorder.install_after()]

    def _require(self, given: Given) -> None:
        """Only `rule.backward` trains, and it always has the targets."""
        if self.state.driven:
            super()._require(given)

    def train(self, call: Callable[[Any], Any], inputs: Any) -> tuple[Any, Tensor]:
        given, targets = self.state.offered, self.state.offered.targets
        assert targets is not None
        if given.mask is None:
            given = given._replace(mask=attention_mask(calls.as_arguments(inputs)[1]))
        self.board.follow_model()
        with self.state.having(driven=True):
            return self.rule.train(_Network(self, call, given), inputs, targets)

    def predict(self, call: Callable[[Any], Any], inputs: Any) -> Any:
        if not self.rule.defines("predict", PassRule):
            return call(inputs)
        self.board.follow_model()
        return self.rule.predict(_Network(self, call, NOTHING), inputs)

    def _at_readout(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.state.driven or not (self.state.open and self.state.active):
            return super()._at_readout(module, args, output)
        message = (
            f"{self.rule.name} needs more than one pass. In place of loss.backward(), "
            "call rule.backward(loss_fn, x, y)."
        )
        return calls.map_first_output(output, partial(refusing, message=message))


class _Network:
    def __init__(self, path: WholePassPath, call: Callable[[Any], Any], given: Given) -> None:
        self._path, self._call, self._given = path, call, given
        self._entries: dict[str, tuple[Tensor, Tensor | None]] = {}
        self._logits: dict[int, Tensor] = {}  # each trace's, as the model laid them out
        self.sites, self.outputs = path.sites, path.readout.outputs
        self.input_shape = path.input_shape

    def draw(self, name: str, shape: tuple[int, ...]) -> Feedback:
        board = self._path.board
        return board.draw(name, board.reference.new_empty(self.outputs, *shape), self._path.rule)

    def observe(self, x: Any, at_tap: AtTap | None = None) -> Trace:
        board = self._path.board
        for_tangents = carrying_tangents(board.plan.layers) if at_tap else contextlib.nullcontext()
        with (
            board.state.having(paused=True, observing=True),
            calls.untouched(board.model),
            for_tangents,
        ):
            return self._record(calls.caller(board.model), x, at_tap)[0]

    def run(self, x: Any, at_tap: AtTap | None = None) -> Trace:
        self._path.state.offered = self._given
        trace, self._entries = self._record(self._call, x, at_tap)
        return trace

    def loss(self, trace: Trace) -> Tensor:
        assert self._given.loss_fn is not None and self._given.targets is not None
        return self._given.loss_fn(trace.output, self._given.targets)

    def error(self, trace: Trace) -> Tensor:
        logits = self._logits[id(trace)]
        (error,) = torch.autograd.grad(self.loss(trace), logits, retain_graph=True)
        return self._path.readout.rows(error)

    def batch(self, trace: Trace) -> Batch:
        return self._path.batch(self._logits[id(trace)], self._given)

    def correlate(self, name: str, vector: Tensor, tensor: Tensor) -> Tensor:
        (tap,) = (tap for tap in self._path.taps if tap.name == name)
        real, dtype = (
            real_units(tap, tensor.shape, self._given.mask),
            self._path.board.reference.dtype,
        )
        rows = real.sum() if real is not None and tap.sequence else tensor.numel() // tap.width
        with calls.without_autocast(tensor):
            return tap.correlate(vector.to(dtype), tensor if real is None else tensor * real) / rows

    def backward(self, loss: Tensor, signals: Mapping[str, Tensor] | None = None) -> None:
        pairs: list[tuple[Tensor, Tensor | None]] = [(loss, None)]
        for name, signal in (signals or {}).items():
            tensor, real = self._entries[name]
            pairs.append((tensor, signal if real is None else signal * real))
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        self._path.state.backward([root for root, _ in pairs], [signal for _, signal in pairs])

    def _record(
        self, call: Callable[[Any], Any], x: Any, at_tap: AtTap | None
    ) -> tuple[Trace, Any]:
        recorder = self._path.recorder
        recorder.start(at_tap)
        try:
            output = call(x)
            assert recorder.logits is not None
            trace = Trace(output, self._path.readout.rows(recorder.logits), recorder.activities)
            self._logits[id(trace)] = recorder.logits
            return trace, recorder.entries
        finally:
            recorder.start(None, on=False)
