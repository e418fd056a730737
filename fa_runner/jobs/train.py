"""Training jobs in this process, singly or as a stack of runs. Every launcher ends up here."""

import gc
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from fa_runner.config.settings import checked
from fa_runner.config.sweep import Planned
from fa_runner.data.splits import Data
from fa_runner.errors import first_line
from fa_runner.jobs import machine
from fa_runner.jobs.display import Display
from fa_runner.jobs.job import Job, Schedule
from fa_runner.jobs.stacks import obstacle_to_stacking
from fa_runner.ranks import from_every_rank, ranks_as
from fa_runner.schema import Settings
from fa_runner.store.runs import Run
from fa_runner.torch_compat import map_tensors
from fa_runner.training.loop import Loop, Record
from fa_runner.training.pipeline.loop import PipelineLoop
from fa_runner.training.recorded.check import Unrecordable
from fa_runner.training.setup.assembly import Assembly, assemble
from fa_runner.training.setup.data import load_data, settled
from fa_runner.training.stack import RunStack


def run_stacks(stacks: Sequence[list[Planned]], display: Display) -> list[Run | None]:
    """None for a job that was not tried. Only an interruption or an unusable folder raises."""
    runs: dict[int, Run] = {}
    jobs = [job for stack in stacks for job in stack]
    pending = list(stacks)
    while pending:
        stack = pending.pop(0)
        settings = checked(stack[0].config)
        device = machine.choose_device(settings.device)
        if cause := machine.why_unusable(device):
            display.warn(
                f"{device} cannot be used again in this process ({cause}), so "
                f"{len(jobs) - len(runs)} of the jobs were not tried. Repeat the command for them."
            )
            break
        machine.configure(settings, device)
        if len(stack) > 1 and (cause := obstacle_to_stacking(settings)):
            display.say_once(f"Runs of mode={settings.mode.name} train singly, because {cause}.")
            pending[:0] = [[job] for job in stack]
        else:
            with display.on_runs(len(stack)):
                runs |= zip(map(id, stack), _run_stack(stack, display), strict=True)
    return [runs.get(id(job)) for job in jobs]


def _run_stack(stack: Sequence[Planned], display: Display) -> list[Run]:
    members = []
    with ExitStack() as everything:
        everything.enter_context(ranks_as(checked(stack[0].config).parallel))
        for planned in stack:
            settings = checked(planned.config)
            data = load_data(settings)
            device = machine.choose_device(settings.device)
            own = everything.enter_context(ExitStack())
            job = own.enter_context(Job(planned, settings, data, device, display))
            settings = settled(settings, data) if settings.is_pipeline else settings
            members.append(OpenJob(job, settings, data, device, close=own.close))
        # How a product is rounded may depend on the stack's size. So the runs that ended before
        # their stack was stopped keep their places in it.
        stopped = {m.job.earlier_stack for m in members if not m.job.is_done} - {None}
        if places := [m for m in members if not m.job.is_done or m.job.earlier_stack in stopped]:
            with machine.collected_afterwards():
                machine.reset_peak_memory(device)
                train(places, display)
    return [member.job.run for member in members]


@dataclass(eq=False)
class OpenJob:
    job: Job
    settings: Settings
    data: Data
    device: torch.device
    close: Callable[[], None]  # writes the result, and unlocks the folder
    is_training: bool = True
    loop: Loop = field(init=False)


def train(members: Sequence[OpenJob], display: Display) -> None:
    names = " ".join(member.job.run.folder.name for member in members).encode()
    stack_id = hashlib.sha256(names).hexdigest()[:10] if len(members) > 1 else None
    try:
        for member in members:
            member.is_training = not member.job.is_done
            with _failing([member]):
                if member.is_training:
                    _start(member, len(members), stack_id)
        while active := _still_training(members):
            if len(members) == 1 or not _train_stacked(members, active, display):
                for member in _still_training(active):
                    _train_alone(member, display)
                    _still_training([member])
    finally:
        for member in members:
            _let_go(member)


def _start(member: OpenJob, runs: int, stack_id: str | None) -> None:
    job = member.job
    job.begin(stack_id)
    if member.settings.is_pipeline:
        parts = assemble(member.settings, member.data, member.device)
        cost, notes = _cost_of_stages(parts), list[str]()
    elif member.device.type == "cpu":
        parts = assemble(member.settings, member.data, member.device)
        cost, notes = _cost_of(parts)
    else:
        # Other kernels keep other tensors, so the cost is the CPU's on every machine. That model
        # is gone before the real one is built.
        parts = assemble(member.settings, member.data, torch.device("cpu"))
        cost, notes = _cost_of(parts)
        parts.rule.remove()
        del parts
        gc.collect()
        parts = assemble(member.settings, member.data, member.device)
    parts.notes += notes
    job.describe(parts, cost)

    def log(record: Record) -> None:
        if member.is_training:
            job.log(record)

    if parts.stage:
        member.loop = PipelineLoop(member.settings, parts, log)
    else:
        member.loop = Loop(member.settings, parts, log, runs)
    job.resume(member.loop)


def _cost_of(parts: Assembly) -> tuple[dict[str, Any] | None, list[str]]:
    """With the notes for the user."""
    if parts.is_untrained:
        return None, []
    try:
        return parts.cost.as_result(), []
    except Exception as error:  # if the pass itself is at fault, the first step will say so
        return None, [f"The cost could not be counted: {first_line(error)}"]


def _cost_of_stages(parts: Assembly) -> dict[str, Any] | None:
    """Each number of bytes is that of the rank with the most."""
    each = from_every_rank(parts.cost.as_result())
    cost = {key: max(own[key] for own in each) for key in each[0]}
    return cost | {"step_bytes_by_rank": [own["step_bytes"] for own in each]}


def _still_training(members: Sequence[OpenJob]) -> list[OpenJob]:
    for member in members:
        if member.is_training and member.loop.finished:
            with _failing([member]):
                member.job.complete(member.loop)
            member.is_training = False
        if not member.is_training:
            member.close()
    return [member for member in members if member.is_training]


def _train_alone(member: OpenJob, display: Display) -> None:
    loop = member.loop
    schedule = Schedule(member.settings.checkpoint_seconds)
    with _failing([member]), machine.threads_for(loop.parts):
        if remark := loop.warm_up():
            display.say_once(remark)
        _forget_warm_up(member.device)
        on_step = display.training(member.settings.epochs, loop.batches.total)
        while not loop.finished:
            record = loop.advance()
            is_free = not member.job.is_saving() or bool(record)
            if record:
                member.job.ended_epoch(loop, record)
            if loop.finished or loop.agree_to_save(is_free and schedule.is_due(bool(record))):
                with schedule.saving():
                    member.job.save(loop, loop.state_dict())
            on_step(loop.progress.step)
        loop.suspend()


def _train_stacked(members: Sequence[OpenJob], active: list[OpenJob], display: Display) -> bool:
    """Trains the runs that are furthest behind, up to the next. False if they have to train singly.

    A stack that was killed as it saved has checkpoints of two steps.
    """
    step, *later = sorted({member.loop.progress.step for member in active})
    live = [member for member in active if member.loop.progress.step == step]
    first = live[0]
    try:
        loops = [m.loop if m in live else _filler(m, first.loop, len(members)) for m in members]
        stack = RunStack(loops)
    except Exception as error:  # if the step itself is at fault, each run will record that
        _give_up_stack(active, error, "building their stack", display)
        return False
    _forget_warm_up(first.device)
    for member in live:
        member.job.joins_stack(len(members))
    try:
        _advance_stack(stack, members, live, min(later, default=None), display)
    except Exception as error:
        _give_up_stack(active, error, "their shared step", display)
    else:
        return True
    # The step was cut short, so each run goes back to its checkpoint. One at fault will fail alone.
    del stack, loops
    for member in live:
        _let_go(member)
    gc.collect()  # the stack may have run out of memory
    for member in live:
        if member.is_training:
            with _failing([member]):
                _start(member, len(members), stack_id=None)
    return False


def _advance_stack(
    stack: RunStack,
    members: Sequence[OpenJob],
    live: list[OpenJob],
    until: int | None,
    display: Display,
) -> None:
    """Goes on until that step, or until the `live` ones have ended or need another recording."""
    first = live[0]
    on_step = display.training(first.settings.epochs, first.loop.batches.total)
    schedule = Schedule(first.settings.checkpoint_seconds)
    while live:
        outcomes = stack.advance()
        step = first.loop.progress.step
        for member, outcome in zip(members, outcomes, strict=True) if any(outcomes) else ():
            if isinstance(outcome, Exception):
                _pass_on_slurms_signal(live, outcome)
                if member in live:
                    _fail(member, outcome)
            elif outcome and member in live:
                with _failing([member]):
                    member.job.ended_epoch(member.loop, outcome)
        is_due = schedule.is_due(ends_epoch=not step % len(first.loop.batches.sizes))
        if is_due or any(outcomes):
            with schedule.saving() if is_due else nullcontext():
                for member in live:
                    if member.is_training and (is_due or member.loop.finished):
                        with _failing([member]):
                            member.job.save(member.loop, stack.state_dict(member.loop))
            live = _still_training(live)
        on_step(step)
        if step == until or first.loop.changes_step:
            break
    stack.dissolve()


def _give_up_stack(active: list[OpenJob], error: Exception, where: str, display: Display) -> None:
    _pass_on_slurms_signal(active, error)
    cause = str(error)
    if not isinstance(error, Unrecordable):
        cause = f"{where} raises {type(error).__name__}: {first_line(error).rstrip('.')}"
    runs = sum(member.is_training for member in active)
    mode = active[0].settings.mode.name
    display.say_once(f"Under mode={mode}, {runs} runs train singly, because {cause}.")


def _pass_on_slurms_signal(members: Sequence[OpenJob], error: Exception) -> None:
    """It comes as an error at any line, and stops the whole stack."""
    if type(error).__module__.startswith("submitit."):
        for member in members:
            if member.is_training:
                _fail(member, error)  # which records it, and raises it again
        raise error


def _filler(member: OpenJob, like: Loop, runs: int) -> Loop:
    """Takes the place of a run that is ahead or has ended. Nothing of it is kept."""
    parts = assemble(member.settings, member.data, member.device)
    loop = Loop(member.settings, parts, lambda record: None, runs)
    loop.load_state_dict(map_tensors(torch.Tensor.clone, like.state_dict()))
    return loop


def _forget_warm_up(device: torch.device) -> None:
    """cuDNN tries kernels that take far more memory than those that it chooses."""
    if device.type == "cuda":
        machine.reset_peak_memory(device)


@contextmanager
def _failing(members: Sequence[OpenJob]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for member in members:
            if member.is_training:
                _fail(member, error)


def _fail(member: OpenJob, error: Exception) -> None:
    member.is_training = False
    member.job.fail(error)


def _let_go(member: OpenJob) -> None:
    if hasattr(member, "loop"):
        member.loop.parts.rule.remove()
        del member.loop
