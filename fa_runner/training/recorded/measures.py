"""The held-out scores and the angles of all of a stack's runs at once."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fa_runner.angles import Angles, in_degrees
from fa_runner.data.batches import Split, Splits
from fa_runner.streams import stream
from fa_runner.torch_compat import map_leaves, map_tensors
from fa_runner.training.measures import Measures
from fa_runner.training.recorded import graph as graphs
from fa_runner.training.recorded.batching import make_batchable
from fa_runner.training.recorded.check import Unrecordable, preserved
from fa_runner.training.recorded.kernels import with_quicker_kernels
from fa_runner.training.recorded.simplify import simplified
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.tasks import Tally

# Recording the angles takes about as long as measuring them so often.
LEAST_ANGLES = 100


class _Batched:
    """A function of one run's inputs and targets, recorded so that it serves all runs."""

    def __init__(
        self,
        parts: Assembly,
        measure: Callable[[Tensor, Tensor], Any],
        batch: Sequence[Tensor],
        is_frequent: bool = False,
    ) -> None:
        """One that `is_frequent` is recorded again in its batched form. It may change no state."""
        self._is_frequent = is_frequent

        def places(inputs: Tensor, targets: Tensor) -> list[Tensor]:
            found: list[Tensor] = []

            def place_of(tensor: Tensor) -> _Place:
                found.append(tensor)
                return _Place(len(found) - 1)

            self._form = map_tensors(place_of, measure(inputs, targets))
            return found

        self.graph = graphs.record_pass(parts, places, batch)
        if self.graph.requests:
            raise Unrecordable("the rule draws noise in it")
        make_batchable(self.graph, parts)
        self._programs: dict[int, Callable[..., Sequence[Tensor]]] = {}

    def __call__(self, state: Sequence[Tensor], *rest: Tensor, shared: int = 0) -> Any:
        """The first `shared` of the rest have no axis for the runs."""
        axes = (*[0] * len(state), *[None] * shared, *[0] * (len(rest) - shared))
        batched = torch.vmap(self.graph.module, axes)
        with torch.no_grad():
            if self._is_frequent and shared not in self._programs:
                module = simplified(graphs.record(batched, [*state, *rest]))
                self._programs[shared] = with_quicker_kernels(module).forward
            found = self._programs.get(shared, batched)(*state, *rest)
        return map_leaves(lambda it: found[it.index] if isinstance(it, _Place) else it, self._form)


class _Place:
    def __init__(self, index: int) -> None:
        self.index = index


class StackMeasures:
    """A method gives None if the runs have to measure that singly."""

    def __init__(
        self, each: Sequence[Measures], splits: Sequence[Splits], measurements: int
    ) -> None:
        """The runs' tensors must not be joined yet. `measurements` counts one run's angles."""
        self._each = each
        self._splits = splits
        first = each[0]
        self._parts = parts = first.parts
        self._size = max(first.least_batch_size, 4 * first.batch_size // len(each))
        self._sums: dict[int, _Batched] = {}  # by the batch's size
        self._angles: _Batched | None = None
        with contextlib.suppress(Unrecordable), first.evaluating():
            held_out = () if parts.task.own_metric else splits[0].held_out.values()
            sizes = {len(rows): split for split in held_out for rows in self._rows(split)}
            examples = {size: split.head(size) for size, split in sizes.items()}
            for inputs, _ in examples.values():
                with parts.autocast():
                    parts.arguments(inputs)  # cuts off any frozen layers, outside the recording
            self._sums = {
                n: _Batched(parts, first.sums, pair, is_frequent=True)
                for n, pair in examples.items()
            }
        # A batch that was cut down to fit leaves no room for several.
        if measurements * len(each) >= LEAST_ANGLES and not (first.warnings or parts.kfac):
            with contextlib.suppress(Unrecordable):
                if parts.rule.traits.needs_indices:
                    raise Unrecordable("it looks its samples up")
                self._angles = _Batched(parts, first.angle_tensors, first.probe)

    def scores(self, state: Sequence[Tensor]) -> list[dict[str, Any]] | None:
        if not self._sums or any(batched.graph.draws for batched in self._sums.values()):
            return None
        found: list[dict[str, Any]] = [{} for _ in self._each]
        for name in self._splits[0].held_out:
            own = [splits.held_out[name] for splits in self._splits]
            tally = Tally(self._parts.task)
            is_shared = all(_is_same(split, own[0]) for split in own)
            readers = [
                split.batches(self._rows(split)) for split in (own[:1] if is_shared else own)
            ]
            for pairs in zip(*readers, strict=True):
                batch = pairs[0] if is_shared else map(torch.stack, zip(*pairs, strict=True))
                tally.add(self._sums[len(pairs[0][1])](state, *batch, shared=2 * is_shared))
            for scores, one in zip(found, tally.of_each_run(len(found)), strict=True):
                scores |= one.read(name)
        return found

    def angles(self, state: Sequence[Tensor]) -> list[Angles] | None:
        if self._angles is None:
            return None
        device = self._parts.device
        graph = self._angles.graph
        generators = [stream(m.seed, "probe", device=device) for m in self._each]
        each = [
            (*m.probe, *graph.drawn((), device, g))
            for m, g in zip(self._each, generators, strict=True)
        ]
        # The passes may move running statistics and the feedback.
        with preserved(state[len(list(self._parts.model.parameters())) :]):
            found = self._angles(state, *map(torch.stack, zip(*each, strict=True)))
        listed = map_tensors(Tensor.tolist, found)
        return [in_degrees(_of_run(listed, run)) for run in range(len(self._each))]

    def _rows(self, split: Split) -> Sequence[Tensor]:
        return torch.arange(len(split)).split(self._size)


def _is_same(one: Split, other: Split) -> bool:
    return one.samples is other.samples and one.rows.equal(other.rows)


def _of_run(angles: Mapping[str, Mapping[str, Any]], run: int) -> dict[str, dict[str, Any]]:
    return {
        layer: {kind: values and values[run] for kind, values in found.items()}
        for layer, found in angles.items()
    }
