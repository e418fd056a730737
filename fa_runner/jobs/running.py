"""Training a list of jobs in this process. Every job of every launcher comes through here."""

from collections.abc import Sequence
from contextlib import ExitStack

from fa_runner.config.planned import Planned
from fa_runner.config.schema import checked
from fa_runner.jobs import backend
from fa_runner.jobs.display import Display
from fa_runner.jobs.job import Job
from fa_runner.jobs.memory import collected_afterwards, reset_peak_memory
from fa_runner.jobs.stacks import obstacle_to_stacking, stacks_of
from fa_runner.jobs.together import Member, train
from fa_runner.store.runs import Run
from fa_runner.training.datasets import load_data


def run_jobs(jobs: Sequence[Planned], display: Display) -> list[Run | None]:
    """None for a job that was not tried. Only an interruption or an unusable folder raises."""
    runs: dict[int, Run] = {}
    pending = stacks_of(jobs)
    while pending:
        stack = pending.pop(0)
        settings = checked(stack[0].config)
        device = backend.choose_device(settings.device)
        if cause := backend.why_unusable(device):
            display.warn(
                f"{device} cannot be used again in this process ({cause}), so "
                f"{len(jobs) - len(runs)} of the jobs were not tried. Repeat the command for them."
            )
            break
        backend.configure(settings, device)
        if len(stack) > 1 and (cause := obstacle_to_stacking(stack, device)):
            display.say_once(f"Runs of mode={settings.mode.name} train singly, because {cause}.")
            pending[:0] = [[job] for job in stack]
        else:
            runs |= zip(map(id, stack), _run_stack(stack, display), strict=True)
    return [runs.get(id(job)) for job in jobs]


def _run_stack(stack: Sequence[Planned], display: Display) -> list[Run]:
    members = []
    with ExitStack() as everything:
        for planned in stack:
            settings = checked(planned.config)
            data, device = load_data(settings), backend.choose_device(settings.device)
            own = everything.enter_context(ExitStack())
            job = own.enter_context(Job(planned, settings, data, device, display))
            members.append(Member(job, settings, data, device, close=own.close))
        if due := [member for member in members if not member.job.is_done]:
            with collected_afterwards():
                reset_peak_memory(device)
                train(due, display)
    return [member.job.run for member in members]
