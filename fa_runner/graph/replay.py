"""A model's blocks for any batch, without another pass of the model.

A pass is recorded once for each shape of input (`blocks.py`), and again when an attribute of the
model has changed. Its blocks may also read side values, such as an attention mask or rotary
positions. Those are computed anew for each batch, by the steps that made them. If one of these
steps then hands another value to Python, the model might take another branch, and the batch gets a
recording of its own.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.graph.blocks import Piece
from fa_runner.graph.steps import StandIns, Step, Value, mapped
from fa_runner.layers import calls

_MOST_RECORDINGS = 512
_MOST_BRANCHES = 4  # for one shape
_UNKNOWN = count()
_PLAIN = (int, float, str)


@dataclass(frozen=True)
class Replay:
    """The blocks of one batch, which can run with other modules and weights than the model's."""

    recording: "Recording"
    sides: dict[Value, Tensor]
    autocast: tuple[str, torch.dtype, bool]  # as the model was called

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model makes its own

    def run(self, index: int, inputs: Tensor, stand_ins: StandIns) -> Tensor:
        block = self.recording.blocks[index]
        (entry,) = block.inputs
        if inputs.shape != entry.shape:
            raise SetupError(
                f"The copy of block '{block.name}' takes the shape {tuple(entry.shape)} for this "
                f"batch, and not {tuple(inputs.shape)}."
            )
        values = self.sides | {entry: inputs.clone() if block.changes_input else inputs}
        last_uses = {value: step for step in block.steps for value in step.reads}
        with torch.autocast(*self.autocast, cache_enabled=False):
            for step in block.steps:
                if not step.run(values, stand_ins):
                    raise SetupError(
                        f"Block '{block.name}' branches on its input's values, so a head cannot "
                        "copy it. Use local."
                    )
                for value in step.reads:  # freed as early as in the model's own pass
                    if last_uses[value] is step and value is not block.output:
                        values.pop(value, None)
        return values[block.output]


class Recording:
    """`blocks` are lasting pieces, from the model's input to its logits."""

    def __init__(self, model: nn.Module, blocks: Sequence[Piece]) -> None:
        self.blocks = blocks
        self.attributes = _plain_attributes(model)  # as any hooks have set them for this pass
        self._model = model
        arguments = [step.arguments for block in blocks for step in block.steps]
        constants = set(map(id, calls.tensors_in(arguments)))
        self._held = [
            (module, name, value)
            for module in model.modules()
            for name, value in vars(module).items()
            if id(value) in constants
        ]
        # The input of each later block is the output of the one before.
        self._sources = {next(iter(b.inputs)): a.output for a, b in pairwise(blocks)}
        self._sides = {value for block in blocks[1:] for value in _side_values(block)}
        steps = dict.fromkeys(step for block in blocks for step in block.steps)
        # All of them are repeated, since one may change a mask in place.
        plain = {step for step in steps if not _is_differentiable(step)}
        wanted = set(self._sides)
        self._side_steps: list[Step] = []
        if wanted or any(step.answer is not None for step in plain):
            for step in reversed(steps):
                if step in plain or not wanted.isdisjoint(step.results):
                    self._side_steps.insert(0, step)
                    wanted.update(map(self._source_of, step.reads))

    @torch.no_grad()
    def sides_for(self, inputs: Any) -> dict[Value, Tensor] | None:
        """None if the model takes another branch for these inputs, or has replaced a tensor."""
        if any(vars(module).get(name) is not value for module, name, value in self._held):
            return None
        if not (self._side_steps or self._sides):
            return {}
        given = zip(self.blocks[0].inputs, calls.tensors_in(inputs), strict=True)
        values = {value: tensor.detach().clone() for value, tensor in given}
        with calls.untouched(self._model) if self._side_steps else ExitStack():
            for step in self._side_steps:
                values |= {it: values[self._source_of(it)] for it in step.reads}
                if not step.run(values):
                    return None
        return {value: values[value] for value in self._sides}

    def _source_of(self, value: Value) -> Value:
        while value in self._sources:
            value = self._sources[value]
        return value


class Recordings:
    """Those of the latest kinds of input. `record` makes one from the model's arguments."""

    def __init__(self, model: nn.Module, record: Callable[[Any], Recording]) -> None:
        self._model = model
        self._record = record
        self._kept: dict[Hashable, list[Recording]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def replay(self, arguments: calls.Arguments) -> Replay:
        weight = next(self._model.parameters())
        autocast = calls.autocast_now(weight.device)
        attributes = _plain_attributes(self._model)
        settings = tuple(tuple(own.values()) for own in attributes.values())
        kind = repr(mapped(_kind_of, arguments)), _kind_of(weight), autocast, settings
        known = self._kept.pop(kind, [])
        self._kept[kind] = known
        if len(self._kept) > _MOST_RECORDINGS:
            del self._kept[next(iter(self._kept))]
        for recording in known:
            if (sides := recording.sides_for(arguments)) is not None:
                return Replay(recording, sides, autocast)
        recording = self._record(arguments)
        for module, own in attributes.items():
            vars(module).update(own)  # a module may count its calls
        if (sides := recording.sides_for(arguments)) is None:
            raise SetupError("The model branches at random, so a head cannot copy it. Use local.")
        known.insert(0, recording)
        del known[_MOST_BRANCHES:]
        return Replay(recording, sides, autocast)


def _plain_attributes(model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """Each module's numbers, flags and names, such as `training`."""
    return {
        module: {name: it for name, it in vars(module).items() if isinstance(it, _PLAIN)}
        for module in model.modules()
    }


def _kind_of(item: Any) -> Hashable:
    if isinstance(item, Tensor):
        return item.shape, item.dtype, item.device
    if hasattr(item, "__dataclass_fields__"):
        return repr(mapped(_kind_of, vars(item)))
    # What cannot be looked into may hold the batch's tensors, and never counts as the same.
    return item if isinstance(item, str | float | int | None) else next(_UNKNOWN)


def _side_values(block: Piece) -> Iterator[Value]:
    own = {*block.inputs, *(value for step in block.steps for value in step.results)}
    return (value for step in block.steps for value in step.reads if value not in own)


def _is_differentiable(step: Step) -> bool:
    return any(value.is_differentiable for value in (*step.reads, *step.results))
