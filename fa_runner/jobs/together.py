"""Driving the loops of open jobs: in one stack while they keep pace, and otherwise one by one."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data
from fa_runner.jobs.display import Display
from fa_runner.jobs.job import Job
from fa_runner.jobs.memory import reset_peak_memory
from fa_runner.training.assembly import assemble
from fa_runner.training.loop import Loop
from fa_runner.training.run_stack import RunStack
from fa_runner.training.traced.graphs import Untraceable


@dataclass(eq=False)
class Member:
    job: Job
    settings: Settings
    data: Data
    device: torch.device
    close: Callable[[], None]  # writes the result, and unlocks the folder
    is_training: bool = True
    loop: Loop = field(init=False)


def train(members: Sequence[Member], display: Display) -> None:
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


def _start(member: Member, runs: int) -> None:
    job = member.job
    job.begin()
    parts = assemble(member.settings, member.data, member.device)
    job.describe(parts)
    member.loop = Loop(member.settings, parts, job.log, runs)
    job.resume(member.loop)


def _still_training(members: Sequence[Member]) -> list[Member]:
    for member in members:
        if member.is_training and member.loop.finished:
            member.job.complete(member.loop)
            member.is_training = False
        if not member.is_training:
            member.close()
    return [member for member in members if member.is_training]


def _train_alone(member: Member, display: Display, until: int | None = None) -> None:
    loop = member.loop
    with _failing([member]):
        if remark := loop.warm_up():
            display.say_once(remark)
        _forget_warm_up(member.device)
        with display.training(member.settings.epochs, loop.batches.total) as on_step:
            while not loop.finished and loop.progress.step != until:
                member.job.stepped(loop, loop.advance(), loop.state_dict)
                on_step(loop.progress.step)
        loop.suspend()


def _train_stacked(members: Sequence[Member], display: Display) -> bool:
    """Until one of them ends. False if they cannot be stacked."""
    first = members[0]
    with _failing(members):
        try:
            stack = RunStack([member.loop for member in members])
        except Untraceable as cause:
            display.say_once(f"{len(members)} runs train singly, because {cause}.")
            return False
        _forget_warm_up(first.device)
        for member in members:
            member.job.joins_stack(len(members))
        states = [functools.partial(stack.state_dict, member.loop) for member in members]
        with display.training(first.settings.epochs, first.loop.batches.total) as on_step:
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
        reset_peak_memory(device)


@contextmanager
def _failing(members: Sequence[Member]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for member in members:
            if member.is_training:
                _fail(member, error)


def _fail(member: Member, error: Exception) -> None:
    member.is_training = False
    member.job.fail(error)


def _let_go(member: Member) -> None:
    if hasattr(member, "loop"):
        member.loop.parts.rule.remove()
        del member.loop
