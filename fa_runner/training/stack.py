"""A stack: runs that differ only in seed or rate, and are advanced by one batched step."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from fa_runner.data.source import InMemory
from fa_runner.streams import global_generator
from fa_runner.torch_compat import map_tensors
from fa_runner.training.loop import Loop, Record
from fa_runner.training.recorded.check import Unrecordable
from fa_runner.training.recorded.measures import StackMeasures
from fa_runner.training.recorded.step import RecordedStep
from fa_runner.training.step import StepInput
from fa_runner.training.tasks import Tally

Outcome = Record | Exception | None


class RunStack:
    """Advances several loops from the same step. If it raises Unrecordable, they are unchanged."""

    def __init__(self, loops: Sequence[Loop]) -> None:
        self.loops = list(loops)
        first = loops[0]
        if not isinstance(first.splits.train.samples, InMemory):
            raise Unrecordable("its data is streamed")
        for loop in loops:
            loop.set_epoch()
        steps = range(0, first.batches.total + 1, first.settings.alignment.every or 2**62)
        self._measures = StackMeasures(
            [loop.measures for loop in loops],
            [loop.splits for loop in loops],
            measurements=sum(map(first.wants_angles, steps)),
        )
        self._step = RecordedStep([loop.step for loop in loops], first.examples(), first.settings)
        assert self._step.joint is not None
        self._joint = self._step.joint
        self._tally = Tally(first.parts.task)
        self._device = first.parts.device
        self._since: float | None = None
        self._starting = True
        self._has_shared = False
        self._failed: set[Loop] = set()
        if self._device.type == "cuda":
            first.rehearse()

    def advance(self) -> list[Outcome]:
        """For each run, what `Loop.advance` would return or raise.

        If the shared step raises, that is no one run's error, and the loops cannot go on.
        """
        self._since = self._since or time.perf_counter()
        first = self.loops[0]
        batches = self._start() if self._starting else [loop.prepare() for loop in self.loops]
        self._tally.add(self._step(batches))
        step = first.progress.step + 1
        self._has_shared = False
        if first.wants_angles(step):
            self._give("angles", self._measures.angles(self._step.state))
        if not step % len(first.batches.sizes):
            self._give("scores", self._measures.scores(self._step.state))
            self._hand_out()
            self._starting = True
        pairs = zip(self.loops, batches, strict=True)
        return [self._complete(loop, batch, step) for loop, batch in pairs]

    def state_dict(self, loop: Loop) -> Record:
        """One run's state. It is copied, because saving a view would save all the runs."""
        self._hand_out()
        if not self._has_shared:
            self._joint.share_moments()
            self._has_shared = True
        self._restore_stream(loop)
        return map_tensors(Tensor.clone, loop.state_dict())

    def dissolve(self) -> None:
        """Ends the stack, so that each loop can go on alone or join another."""
        self._hand_out()
        self._joint.release()
        for loop in self.loops:
            self._restore_stream(loop)
            loop.suspend()

    def _complete(self, loop: Loop, batch: StepInput, step: int) -> Outcome:
        if loop in self._failed:
            loop.keep_pace(step)
            return None
        if self._starting:  # an epoch has ended, and the rest of its time is the run's own
            loop.start_clock()
        try:
            return loop.complete(batch)
        except Exception as error:
            self._failed.add(loop)
            loop.keep_pace(step)
            return error

    def _give(self, what: str, each: Sequence[Record] | None) -> None:
        for loop, found in zip(self.loops, each or (), strict=False):
            loop.measured[what] = found

    def _start(self) -> list[StepInput]:
        """A loop that starts or resumes an epoch sets the global stream. Its run keeps a copy."""
        batches = []
        totals = []
        self._starting = False
        if self.loops[0].progress.step == 0 and self.loops[0].wants_angles(0):
            self._give("angles", self._measures.angles(self._step.state))
        for loop, generator in zip(self.loops, self._step.generators, strict=True):
            batches.append(loop.prepare())
            generator.set_state(global_generator(self._device).get_state())
            totals.append(loop.tally.totals)
        self._tally.totals = {
            name: torch.stack([one[name] for one in totals]) if isinstance(value, Tensor) else value  # type: ignore[misc]
            for name, value in totals[0].items()
        }
        return batches

    def _restore_stream(self, loop: Loop) -> None:
        if not self._starting:
            generator = self._step.generators[self.loops.index(loop)]
            global_generator(self._device).set_state(generator.get_state())

    def _hand_out(self) -> None:
        """Gives each run its sums, and an equal share of the time."""
        if not self._since:
            return
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        share = (time.perf_counter() - self._since) / len(self.loops)
        self._since = None
        for loop, tally in zip(self.loops, self._tally.of_each_run(len(self.loops)), strict=True):
            loop.progress.seconds += share
            loop.tally = tally
