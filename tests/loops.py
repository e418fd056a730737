"""Settings and training loops, from what would be typed after fa-run."""

from fa_runner.config.settings import checked
from fa_runner.config.sources import start_hydra
from fa_runner.config.sweep import plan_sweep
from fa_runner.training.loop import Loop
from fa_runner.training.setup.assembly import assemble
from fa_runner.training.setup.data import load_data


def settings_for(*overrides):
    (job,) = plan_sweep(start_hydra(None), overrides, False, "unused").jobs
    return checked(job.config)


def loop_on(device, *overrides, log=lambda record: None):
    return loop_of(settings_for(*overrides), device, log)


def loop_of(settings, device, log=lambda record: None):
    return Loop(settings, assemble(settings, load_data(settings), device), log)
