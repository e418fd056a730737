"""What `fa-run` does with a sweep: check it, list it or run it, and close it with its table."""

from pathlib import Path

from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.sweep import Sweep
from fa_runner.errors import SetupError
from fa_runner.jobs.closing import close_sweep
from fa_runner.jobs.display import Display
from fa_runner.jobs.launch import Launcher
from fa_runner.jobs.preflight import Preflight
from fa_runner.ranks import rank, world_size
from fa_runner.report.captions import counted


def carry_out(hydra: Hydra, sweep: Sweep, import_path: list[str]) -> int:
    """The exit status."""
    if world_size() > 1 and sweep.launcher != "basic":
        raise SetupError("torchrun cannot be combined with a launcher.")
    config = sweep.jobs[0].config
    preflight = Preflight(run_here=sweep.launcher != "submitit_slurm")
    jobs = preflight.distinct(sweep.jobs)
    if sweep.intervals:
        from fa_runner.jobs import search  # Optuna takes a while to import

        rows = search.plan_rows(sweep, jobs, preflight)
        count, lines = search.count_jobs(rows), [row.describe() for row in rows]
    else:
        count = len(jobs)
        lines = [" ".join([preflight.folder_name(own), *job.varied]) for job, own in jobs]

    display = Display(quiet=rank() > 0, brief=count > 1)
    if config["dry_run"]:
        for line in (*lines, f"{counted(count, 'job')}, all valid. Nothing was trained."):
            display.say(line)
    for note in preflight.about_data:
        display.say(note)
    for note in preflight.about_options:
        display.say(note, style="yellow")
    if config["dry_run"]:
        return 0

    launcher = Launcher(hydra, sweep, import_path, display)
    Path(config["output_dir"]).mkdir(parents=True, exist_ok=True)
    for subject, wires in preflight.wirings if display.brief else ():  # a single run shows its own
        display.say(subject, style="bold")
        display.wiring(wires)
    if sweep.intervals:
        search.search(sweep, rows, launcher, display)
    else:
        launcher.run([job for job, _ in jobs])
    status = close_sweep(config, launcher.runs, preflight.about_options) if rank() == 0 else 0
    launcher.close()
    return status
