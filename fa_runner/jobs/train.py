"""Training jobs in this process, singly or as a stack of runs. Every launcher ends up here."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from fa_runner.config.instantiate import impure_code
from fa_runner.config.settings import Settings, checked
from fa_runner.config.sweep import Planned
from fa_runner.data.splits import Data
from fa_runner.errors import first_line
from fa_runner.jobs import machine
from fa_runner.jobs.display import Display
from fa_runner.jobs.job import Job
from fa_runner.report.rows import grouped
from fa_runner.store.runs import Run
from fa_runner.training.loop import Loop
from fa_runner.training.measures import cost_of
from fa_runner.training.recorded.graph import Unrecordable
from fa_runner.training.setup.assembly import assemble
from fa_runner.training.setup.data import load_data
from fa_runner.training.stack import RunStack


def run_jobs(jobs: Sequence[Planned], display: Display) -> list[Run | None]:
    """None for a job that was not tried. Only an interruption or an unusable folder raises."""
    runs: dict[int, Run] = {}
    pending = stacks_of(jobs)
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
        if len(stack) > 1 and (cause := obstacle_to_stacking(stack, device)):
            display.say_once(f"Runs of mode={settings.mode.name} train singly, because {cause}.")
            pending[:0] = [[job] for job in stack]
        else:
            with display.on_runs(len(stack)):
                runs |= zip(map(id, stack), _run_stack(stack, display), strict=True)
    return [runs.get(id(job)) for job in jobs]


def _run_stack(stack: Sequence[Planned], display: Display) -> list[Run]:
    members = []
    with ExitStack() as everything:
        for planned in stack:
            settings = checked(planned.config)
            data, device = load_data(settings), machine.choose_device(settings.device)
            own = everything.enter_context(ExitStack())
            job = own.enter_context(Job(planned, settings, data, device, display))
            members.append(OpenJob(job, settings, data, device, close=own.close))
        if due := [member for member in members if not member.job.is_done]:
            with machine.collected_afterwards():
                machine.reset_peak_memory(device)
                train(due, display)
    return [member.job.run for member in members]


_OBSTACLES: dict[str, str | None] = {}


def stacks_of(jobs: Sequence[Planned]) -> list[list[Planned]]:
    """At most `stack` jobs each, which differ only in seed or rate. Single ones keep order."""
    stacks = []
    for alike in grouped(jobs, lambda job: _kind(job) if _most(job) > 1 else id(job)):
        # Equal rates share a call of the optimizer; and every process locks folders in one order.
        alike.sort(key=lambda job: (job.config["lr"], job.config["seed"]))
        count = -(-len(alike) // _most(alike[0]))
        bounds = [len(alike) * index // count for index in range(count + 1)]
        stacks += [alike[start:end] for start, end in itertools.pairwise(bounds)]
    return stacks


def obstacle_to_stacking(stack: Sequence[Planned], device: torch.device) -> str | None:
    """Why these jobs cannot be stacked, or None. It tries two, before any folder is opened."""
    kind = _kind(stack[0])
    if kind not in _OBSTACLES:
        with machine.collected_afterwards():
            _OBSTACLES[kind] = _obstacle([stack[0], stack[-1]], device)
    return _OBSTACLES[kind]


def _obstacle(jobs: Sequence[Planned], device: torch.device) -> str | None:
    loops = []
    if cause := impure_code(checked(jobs[0].config)):
        return cause  # without building it, which would move any state that its class keeps
    try:
        for job in jobs:
            settings = checked(job.config | {"compile": False, "cuda_graphs": False})
            parts = assemble(settings, load_data(settings), device)
            loops.append(Loop(settings, parts, lambda record: None, runs=len(jobs)))
        RunStack(loops, every_size=False)
    except Unrecordable as cause:
        return str(cause)
    except Exception as error:
        return f"trying to stack them raises {type(error).__name__}"  # which each will record
    finally:
        for loop in loops:
            loop.parts.rule.remove()
    return None


def _kind(job: Planned) -> str:
    return json.dumps(
        {key: value for key, value in job.config.items() if key not in ("seed", "lr")}
    )


def _most(job: Planned) -> int:
    return job.config.get("stack", 1)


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
    try:
        for member in members:
            with _failing([member]):
                _start(member, len(members))
        while active := _still_training(members):
            step = max(member.loop.progress.step for member in active)
            # A stack that was killed has checkpoints of slightly different steps.
            if behind := [member for member in active if member.loop.progress.step < step]:
                _train_alone(behind[0], display, until=step)
            elif len(active) == 1 or not _train_stacked(active, display):
                for member in active:
                    _train_alone(member, display)
    finally:
        for member in members:
            _let_go(member)


def _start(member: OpenJob, runs: int) -> None:
    job = member.job
    job.begin()
    parts = assemble(member.settings, member.data, member.device)
    try:
        cost = cost_of(member.settings, member.data, parts)
    except Exception as error:  # if the pass itself is at fault, the first step will say so
        cost = None
        parts.notes.append(f"The cost could not be counted: {first_line(error)}")
    job.describe(parts, cost)
    member.loop = Loop(member.settings, parts, job.log, runs)
    job.resume(member.loop)


def _still_training(members: Sequence[OpenJob]) -> list[OpenJob]:
    for member in members:
        if member.is_training and member.loop.finished:
            member.job.complete(member.loop)
            member.is_training = False
        if not member.is_training:
            member.close()
    return [member for member in members if member.is_training]


def _train_alone(member: OpenJob, display: Display, until: int | None = None) -> None:
    loop = member.loop
    with _failing([member]):
        if remark := loop.warm_up():
            display.say_once(remark)
        _forget_warm_up(member.device)
        on_step = display.training(member.settings.epochs, loop.batches.total)
        while not loop.finished and loop.progress.step != until:
            member.job.stepped(loop, loop.advance(), loop.state_dict)
            on_step(loop.progress.step)
        loop.suspend()


def _train_stacked(members: Sequence[OpenJob], display: Display) -> bool:
    """Trains them as a stack until one ends. False if they cannot be stacked."""
    first = members[0]
    with _failing(members):
        try:
            stack = RunStack([member.loop for member in members])
        except Unrecordable as cause:
            display.say_once(f"{len(members)} runs train singly, because {cause}.")
            return False
        _forget_warm_up(first.device)
        for member in members:
            member.job.joins_stack(len(members))
        states = [functools.partial(stack.state_dict, member.loop) for member in members]
        on_step = display.training(first.settings.epochs, first.loop.batches.total)
        one_has_ended = False
        while not one_has_ended:
            for member, outcome, state in zip(members, stack.advance(), states, strict=True):
                if isinstance(outcome, FloatingPointError):
                    _fail(member, outcome)
                else:
                    member.job.stepped(member.loop, outcome, state)
                if outcome is not None:
                    one_has_ended |= member.loop.finished or not member.is_training
            on_step(first.loop.progress.step)
        stack.dissolve()
    return True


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
