"""Training a list of jobs in this process. Every job of every launcher comes through here."""

from collections.abc import Sequence

import torch

from fa_runner.config.planned import Planned
from fa_runner.config.schema import checked
from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data
from fa_runner.jobs import backend
from fa_runner.jobs.display import Display
from fa_runner.jobs.job import Job
from fa_runner.jobs.memory import collected_afterwards, reset_peak_memory
from fa_runner.report.runs import Run
from fa_runner.training.assembly import assemble
from fa_runner.training.datasets import load_data
from fa_runner.training.loop import Loop


def run_jobs(jobs: Sequence[Planned], display: Display) -> list[Run]:
    """In the order given. Only an interruption, or a folder that cannot be used, raises."""
    return [_run_job(planned, display) for planned in jobs]


def _run_job(planned: Planned, display: Display) -> Run:
    settings = checked(planned.config)
    device = backend.choose_device(settings.device)
    backend.configure(settings, device)
    data = load_data(settings)
    with Job(planned, settings, data, device, display) as job:
        if not job.is_done:
            with collected_afterwards():
                try:
                    _train(job, settings, data, device, display)
                except Exception as error:
                    job.fail(error)
    return job.run


def _train(
    job: Job, settings: Settings, data: Data, device: torch.device, display: Display
) -> None:
    reset_peak_memory(device)
    job.begin()
    parts = assemble(settings, data, device)
    try:
        job.describe(parts)
        loop = Loop(settings, parts, job.log)
        job.resume(loop)
        with display.training(settings.epochs, loop.batches.total) as on_step:
            while not loop.finished:
                job.stepped(loop, loop.advance())
                on_step(loop.progress.step)
        job.complete(loop)
    finally:
        parts.rule.remove()
