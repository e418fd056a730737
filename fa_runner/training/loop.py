"""The loop over steps: what is measured when, and which epoch counts.

Its state is whole after every step, so it can stop there and go on to the same result.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from fa_runner.angles import Angles
from fa_runner.config.instantiate import impure_code
from fa_runner.errors import SetupError
from fa_runner.ranks import from_every_rank, from_first_rank, replica, replicas, world_size
from fa_runner.schema import Settings
from fa_runner.store.format import PROJECTION
from fa_runner.streams import (
    global_states,
    global_streams_restored,
    set_global_states,
)
from fa_runner.training.best import BestWeights
from fa_runner.training.chance import chance_of
from fa_runner.training.frozen_features import FrozenFeatures
from fa_runner.training.measures import Measures, as_logged
from fa_runner.training.movement import Movement
from fa_runner.training.recorded.check import Unrecordable
from fa_runner.training.recorded.step import RecordedStep, replay_pays
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.setup.memory import return_freed_memory
from fa_runner.training.setup.model import lay_out_state_as_weights
from fa_runner.training.step import Batches, Step, StepInput
from fa_runner.training.tasks import Sums, Tally

Record = dict[str, Any]
_LOSSES = {"train/loss", "val/loss", "test/loss"}
ONLY_FOR_STEPS = ("optimizer", "kfac")  # which the state of a finished run may lack
_STEPS_PER_VOTE = 16  # ranks have to agree on a checkpoint, and agreeing stalls a GPU
_LARGE_STEP_BYTES = 2**27  # beside a smaller step, the memory that angles leave is not returned


@dataclass
class Progress:
    epoch: int = 0  # how many are complete
    step: int = 0
    seconds: float = 0.0
    best: Record = field(default_factory=dict)  # the record of the best epoch
    angles: Record = field(default_factory=dict)
    initial_angles: Record = field(default_factory=dict)
    projections: dict[str, tuple[float, int]] = field(default_factory=dict)  # a sum and a count
    traffic: Record = field(default_factory=dict)  # of a pipeline: its bytes, and its ranks' times

    def add_angles(self, angles: Angles) -> None:
        """Keeps the latest angles, and each layer's mean projection."""
        self.angles = {}
        for layer, found in angles.items():
            total, count = self.projections.get(layer, (0.0, 0))
            if (projection := found[PROJECTION]) is not None:
                total += projection
                count += 1
            self.projections[layer] = total, count
            self.angles[layer] = found | {PROJECTION: total / count if count else None}


class Loop:
    def __init__(
        self, settings: Settings, parts: Assembly, log: Callable[[Record], None], runs: int = 1
    ) -> None:
        """`runs` is how many share the memory."""
        self.settings = settings
        self._log = log
        self.parts = parts
        self.measures = self._new_measures()
        self._runs = runs
        self.progress = Progress()
        self._since: float | None = None
        self._movement = Movement(parts)
        self._initial_loss = self.measures.probe_loss()
        self._skip_frozen_layers()
        self.step = self._new_step()
        self._do_step: Callable[[StepInput], Sums] | None = None
        self.tally = Tally(parts.task)
        self._pending: Iterator[StepInput] | None = None
        self._streams: Record | None = None  # as a checkpoint within an epoch left them
        self.measured: Record = {}  # the next scores and angles, if a stack has found them
        self.best_weights = self._new_best_weights()

    @property
    def finished(self) -> bool:
        progress = self.progress
        patience = self.settings.patience or math.inf
        if not progress.best:
            return False
        return progress.epoch >= min(self.settings.epochs, progress.best["epoch"] + patience)

    @property
    def has_best_on_disk(self) -> bool:
        """Whether the loop's owner has to save the best epoch as it ends. No state holds it."""
        return bool(self.progress.best) and self.best_weights.belong_on_disk(self.finished)

    def advance(self) -> Record | None:
        """One step, and the epoch's record if that ends one. Divergence is a FloatingPointError."""
        if not self.settings.epochs:
            return self._evaluate_only()
        if self._do_step is None:
            self.warm_up()
        assert self._do_step is not None
        self.start_clock()
        batch = self.prepare()
        self.tally.add(self._do_step(batch))
        record = self.complete(batch)
        if self.changes_step:
            self._do_step = None
        return record

    def warm_up(self) -> str | None:
        """Compiles, and lets cuDNN choose its kernels, off the clock. May return a remark."""
        self.set_epoch()
        self._do_step = self.step
        remark = self._frozen.remark
        lay_out_state_as_weights(self.parts.optimizer)
        compiles = self.settings.compile and self.settings.epochs
        if compiles or replay_pays(self.settings, self.step, self.batches.total):
            try:
                recorded = RecordedStep([self.step], self.examples(), self.settings)
                self._do_step = lambda batch: recorded([batch])
            except Unrecordable as cause:
                remark = self._compile_model(str(cause)) if compiles else remark
        if self.parts.device.type == "cuda":
            self.rehearse()
        return remark

    def rehearse(self) -> None:
        """Makes every kind of pass once, and changes nothing."""
        parts = self.parts
        weights: list[Tensor] = [p for p in parts.model.parameters() if p.requires_grad]
        for inputs, targets, indices, *_ in self.examples():
            with parts.rule.passes.probing(weights), parts.autocast():
                x = parts.arguments(inputs)
                mask = parts.task.mask(inputs, targets)
                parts.rule.backward(parts.task.loss, x, targets, indices, mask=mask)
        with global_streams_restored(parts.device):
            self.measures.scores(self.splits)

    def examples(self) -> list[StepInput]:
        """A batch of each size, the usual one first."""
        with global_streams_restored(self.parts.device):
            return self.batches.examples()

    def suspend(self) -> None:
        """Lets other code use the global streams until the next step."""
        self._stop_clock()
        self._do_step = None  # a stack may move the tensors that a compiled one holds
        if self._pending is not None:
            self._streams = global_states(self.parts.device)
            self._pending = None

    def start_clock(self) -> None:
        self._since = self._since or time.perf_counter()

    def prepare(self) -> StepInput:
        progress = self.progress
        if self._pending is None:
            self.set_epoch()
            if progress.step == 0 and self.wants_angles(0):
                self._measure_angles()
                progress.initial_angles = progress.angles
            self._pending = self._rest_of_epoch()
        return next(self._pending)

    def complete(self, batch: StepInput) -> Record | None:
        progress = self.progress
        progress.step += 1
        self.parts.rule.state.steps.taken = progress.step  # a recorded step does not count itself
        ends_epoch = not progress.step % len(self.batches.sizes)
        wants_angles = self.wants_angles(progress.step)
        if self._do_step is self.step and (wants_angles or ends_epoch):
            self.step.clear_gradients()  # which makes room for the measurements
        if wants_angles:
            self._measure_angles()
        return self._end_epoch(batch.lr) if ends_epoch else None

    def keep_pace(self, step: int) -> None:
        """In place of `complete`, for a run that has failed and only holds its place in a stack."""
        self.progress.step = step
        if not step % len(self.batches.sizes):
            self.progress.epoch = step // len(self.batches.sizes)
            self.tally = Tally(self.parts.task)
            self._pending = None

    def wants_angles(self, step: int) -> bool:
        """Once the hidden layers have frozen, the result keeps the last angles that there were."""
        every = self.settings.alignment.every
        last = self._last_hidden_step
        is_due = every and step <= last and (step % every == 0 or step == last)
        return bool(is_due and self.measures.angle_samples)

    @property
    def changes_step(self) -> bool:
        """Whether the rule's own epochs have just ended, so that a recorded step is out of date."""
        return self.progress.step == self._last_hidden_step < self.batches.total

    def agree_to_save(self, is_due: bool) -> bool:
        """The first rank's answer. Every rank has to ask after the same step."""
        step = self.progress.step
        if world_size() > 1 and step % len(self.batches.sizes) and step % _STEPS_PER_VOTE:
            return False
        return from_first_rank(lambda: is_due)

    def summary(self) -> Record:
        """The entries of result.json for a run that has finished."""
        progress = self.progress
        best = self.progress.best
        scores = [key for key in best if key.startswith(("val/", "test/"))]
        warnings = self.parts.task.warnings(best) + self.measures.warnings + self.parts.warnings
        return {
            **{key.replace("/", "_"): best[key] for key in scores},
            "best_epoch": best["epoch"],
            "angles": progress.angles,
            "initial_angles": progress.initial_angles,
            "angle_samples": self.measures.angle_samples if progress.angles else 0,
            "chance": chance_of(self.parts.task, self.parts.splits),
            "initial_loss": float(self._initial_loss),
            "moved": self._movement.by_layer() if progress.step else {},
            "freezes_after": self.parts.rule.traits.freezes_after,
            "seconds_per_epoch": progress.seconds / max(1, progress.epoch),
            "warnings": warnings,
        }

    def state_dict(self) -> Record:
        """Every rank has to call this at the same step."""
        self._stop_clock()
        within = {}
        if self.progress.step % len(self.batches.sizes):
            self.parts.rule.synchronize()
            streams = self._streams or global_states(self.parts.device)
            within["within_epoch"] = from_every_rank(
                {"sums": self.tally.on_host(), "streams": streams}
            )
        state = {name: part.state_dict() for name, part in self.parts.stateful().items()}
        best = {} if self.has_best_on_disk else self.best_weights.state(self.finished)
        return state | within | {"progress": asdict(self.progress)} | best

    def weights(self) -> Record:
        """The whole model's, at least on the first rank. Every rank has to ask."""
        return dict(self.parts.model.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.progress = Progress(**state["progress"])
        self._load_parts(state)
        self._pending = None
        self._do_step = None
        self.parts.rule.state.steps.taken = self.progress.step
        self.best_weights.load(state)
        if ranks := state.get("within_epoch"):
            if len(ranks) != replicas():
                raise SetupError(
                    f"This run stopped within an epoch, on {len(ranks)} ranks. Go on with as many."
                )
            sums: Sums = ranks[replica()]["sums"]
            device = self.parts.device
            self._streams = ranks[replica()]["streams"]
            self.tally.totals = {
                k: v.to(device) if isinstance(v, Tensor) else v for k, v in sums.items()
            }

    def _new_measures(self) -> Measures:
        return Measures(self.settings, self.parts)

    def _new_step(self) -> Step:
        return Step(self.settings, self.parts)

    def _new_best_weights(self) -> BestWeights:
        return BestWeights(self.parts, self._runs)

    def _load_parts(self, state: Mapping[str, Any]) -> None:
        for name, part in self.parts.stateful().items():
            if not (self.finished and name in ONLY_FOR_STEPS):
                part.load_state_dict(state[name])

    def _rest_of_epoch(self) -> Iterator[StepInput]:
        batches = self.batches.of_epoch(self.progress.epoch)
        # Read and dropped, so that the workers of a streamed data set draw what they did.
        for _ in range(self.progress.step % len(self.batches.sizes)):
            next(batches)
        if self._streams:
            set_global_states(self._streams, self.parts.device)
            self._streams = None
        return batches

    @property
    def _last_hidden_step(self) -> int:
        """The last in which the hidden layers learn."""
        return (self.parts.rule.traits.freezes_after or self.settings.epochs) * len(
            self.batches.sizes
        )

    def _compile_model(self, cause: str) -> str:
        ours = not impure_code(self.settings, groups=("model", "mode"))
        part = "Only the model" if ours and self.step.compile_model() else "Nothing"
        graphs = ", and no CUDA graph is captured" if self.settings.cuda_graphs else ""
        return f"{part} is compiled{graphs}, because {cause}."

    def _skip_frozen_layers(self) -> None:
        began = time.perf_counter()
        with self.parts.autocast():
            self._frozen = FrozenFeatures(self.parts, self.settings, self._runs)
        self.progress.seconds += 0 if self._since else time.perf_counter() - began
        self.parts.arguments = self._frozen.arguments
        self.splits = self._frozen.splits
        self.batches = Batches(self.settings, self.parts, self.splits.train)

    def set_epoch(self) -> None:
        rule = self.parts.rule
        was_shallow = self.parts.rule.loop.is_shallow
        rule.set_epoch(self.progress.epoch)
        if rule.loop.is_shallow and not was_shallow:
            self._skip_frozen_layers()

    def _end_epoch(self, lr: float) -> Record:
        progress = self.progress
        every = self.settings.alignment.every
        self.parts.rule.synchronize()
        record: Record = {"step": progress.step, "epoch": progress.epoch + 1, "lr": lr}
        record |= self.tally.read("train")
        self.tally = Tally(self.parts.task)
        self._pending = None
        self._score(record)
        logged = (key for key in record if key.startswith("rule/"))
        means = {key.removeprefix("rule/"): record[key] for key in logged}
        self.parts.rule.loop.review(means, len(self.batches.sizes))
        if self.finished and every and progress.step % every and progress.step < self.batches.total:
            self._measure_angles()  # patience has run out
        return record

    def _evaluate_only(self) -> Record:
        self.start_clock()
        if self.settings.alignment.every:
            self._measure_angles()
            self.progress.initial_angles = self.progress.angles
        self._score(record := {"step": 0, "epoch": 0})
        return record

    def _score(self, record: Record) -> None:
        progress = self.progress
        task = self.parts.task
        splits = self.splits
        record |= self.measured.pop("scores", None) or self.measures.scores(splits)
        progress.epoch = record["epoch"]
        self._stop_clock()
        record["seconds"] = progress.seconds
        self._log(record)
        if not all(math.isfinite(record[key]) for key in record.keys() & _LOSSES):
            raise FloatingPointError(f"The loss is not finite in epoch {progress.epoch}. Lower lr.")
        if 0 < progress.epoch <= (self.parts.rule.traits.freezes_after or 0):
            return  # the output layer has yet to learn, so this epoch does not count
        if not progress.best or not splits.val or task.merit(record) > task.merit(progress.best):
            progress.best = record
            self.best_weights.keep()

    def _stop_clock(self) -> None:
        if self._since:
            self.progress.seconds += time.perf_counter() - self._since
        self._since = None

    def _measure_angles(self) -> None:
        step = self.progress.step
        if step > self._last_hidden_step or not self.measures.angle_samples:
            return
        angles = self.measured.pop("angles", None) or self.measures.angles()
        self.progress.add_angles(angles)
        if self.parts.step_bytes > _LARGE_STEP_BYTES:
            return_freed_memory()
        record: Record = {"step": step, "epoch": step / len(self.batches.sizes)}
        self._log(record | as_logged(angles, self.parts.rule.plan.output_layers))
