"""The loop of one rank of a pipeline.

Within an epoch the ranks are at different steps, and nothing makes them meet. So each saves its
share of a checkpoint by itself, and angles that fall due wait for the end of the epoch.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from fa_runner.ranks import from_every_rank, world_size
from fa_runner.schema import Settings
from fa_runner.streams import global_states
from fa_runner.training.best import BestWeights
from fa_runner.training.loop import Loop, Record
from fa_runner.training.measures import Measures
from fa_runner.training.pipeline.best import PipelineBestWeights
from fa_runner.training.pipeline.measures import PipelineMeasures
from fa_runner.training.pipeline.readout import ReadoutCopy
from fa_runner.training.pipeline.state import DividedState
from fa_runner.training.pipeline.steps import Relay, StageStep
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.setup.model import lay_out_state_as_weights
from fa_runner.training.step import Step, StepInput


class PipelineLoop(Loop):
    def __init__(self, settings: Settings, parts: Assembly, log: Callable[[Record], None]) -> None:
        assert parts.stage is not None and settings.mode.parts is not None
        self._stage = parts.stage
        self._relay = Relay(parts.stage, parts.device)
        self._link = self._relay.link
        self._state = DividedState(parts, parts.stage)
        self._readout = ReadoutCopy(parts, parts.stage, self._link.traffic, settings.mode.parts)
        self._is_backprop = parts.rule.traits.is_backprop
        self._began = 0.0  # the steps of this epoch
        super().__init__(settings, parts, log)

    def warm_up(self) -> None:
        self.set_epoch()
        self._do_step = self.step
        lay_out_state_as_weights(self.parts.optimizer)

    def prepare(self) -> StepInput:
        batch = super().prepare()
        self._readout.before_step(self._steps_in_epoch)
        return batch

    def complete(self, batch: StepInput) -> Record | None:
        if self._steps_in_epoch == len(self.batches.sizes) - 1:
            self._meet()
        return super().complete(batch)

    def wants_angles(self, step: int) -> bool:
        steps = len(self.batches.sizes)
        since_last_end = range(max(0, step - steps + 1), step + 1)
        return step % steps == 0 and any(map(super().wants_angles, since_last_end))

    def agree_to_save(self, is_due: bool) -> bool:
        """Within an epoch, the first rank's answer goes up with the next batch."""
        if self._is_backprop or not self._steps_in_epoch:
            return super().agree_to_save(is_due)
        if self._stage.is_first:
            is_due = is_due and not self._readout.is_under_way
        else:
            is_due = self._link.next_is_marked
        if is_due:
            self._link.mark_next()
        return is_due

    def summary(self) -> Record:
        summary = super().summary()
        moved: dict[str, float] = {}
        for shares in from_every_rank(summary["moved"]):
            moved |= {layer: share for layer, share in shares.items() if not math.isnan(share)}
        traffic = self.progress.traffic
        times = zip(traffic["idle_seconds"], traffic["seconds"], strict=True)
        pipeline = {
            "parts": from_every_rank(len(self._stage.parts)),
            "bytes_up": traffic["bytes_up"],
            "bytes_down": traffic["bytes_down"],
            "idle_share": [idle / seconds for idle, seconds in times],
        }
        return summary | {"moved": moved, "pipeline": pipeline}

    def state_dict(self) -> Record:
        """That of a run that goes on has this rank's share apart, under "stage"."""
        self._stop_clock()
        state: Record = {"progress": asdict(self.progress)}
        if self.finished and self.has_best_on_disk:
            return state
        if self.finished:
            whole = {name: self._state.whole(name) for name in ("model", "rule")}
            return state | whole | self.best_weights.state(finished=True)
        within = {
            "sums": self.tally.on_host(),
            "streams": self._streams or global_states(self.parts.device),
            "readout": self._readout.state(),
            "traffic": asdict(self._link.traffic),
        }
        own = self._state.own() | {"within_epoch": within}
        best = {} if self.has_best_on_disk else self.best_weights.state(finished=False)
        return state | best | {"rule": self._state.common, "stage": own}

    def weights(self) -> Record:
        return self._state.whole("model")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stages = state.get("stages", [])
        if not state["progress"]["step"] % len(self.batches.sizes):
            super().load_state_dict(state)
            return
        sums = stages[-1]["sums"] if self._stage.is_last else {}
        within = [{"sums": sums, "streams": stages[0]["streams"]}]
        super().load_state_dict({**state, "within_epoch": within})
        self._readout.load(stages[0]["readout"])
        for stage in stages:
            self._add_bytes(stage["traffic"])

    def _new_measures(self) -> Measures:
        return PipelineMeasures(self.settings, self.parts, self._stage, self._relay, self._state)

    def _new_step(self) -> Step:
        if not self._is_backprop:
            return StageStep(self.settings, self.parts, self._relay)
        from fa_runner.training.pipeline.backprop import BackpropStep  # which takes a second

        return BackpropStep(self.settings, self.parts, self._stage, self._link.traffic)

    def _new_best_weights(self) -> BestWeights:
        return PipelineBestWeights(self.parts, self._state)

    def _load_parts(self, state: Mapping[str, Any]) -> None:
        self._state.load(state)

    @property
    def _steps_in_epoch(self) -> int:
        return self.progress.step % len(self.batches.sizes)

    def _rest_of_epoch(self) -> Iterator[StepInput]:
        self._began = time.perf_counter()
        self._link.traffic.clear()
        if not self._steps_in_epoch:
            self._readout.refresh()
        if self._stage.is_first or self._is_backprop:
            return super()._rest_of_epoch()
        self._streams = None
        return self._relay.received(len(self.batches.sizes) - self._steps_in_epoch)

    def _meet(self) -> None:
        """After the epoch's last step."""
        self._link.flush()
        self._readout.finish_transfer()
        own = self._link.traffic
        busy = time.perf_counter() - self._began - own.waited_seconds
        each = from_every_rank((busy, asdict(own)))
        seconds = time.perf_counter() - self._began
        traffic = self.progress.traffic
        if len(traffic.get("seconds", ())) != world_size():  # it may have begun on other ranks
            traffic.update(seconds=[0.0] * world_size(), idle_seconds=[0.0] * world_size())
        for number, (busy, sent) in enumerate(each):
            traffic["seconds"][number] += seconds
            traffic["idle_seconds"][number] += max(0.0, seconds - busy)
            self._add_bytes(sent)
        self._state.synchronize()

    def _add_bytes(self, sent: Record) -> None:
        traffic = self.progress.traffic
        for key in ("bytes_up", "bytes_down"):
            traffic[key] = traffic.get(key, 0) + sent[key]
