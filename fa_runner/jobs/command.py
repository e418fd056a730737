"""What `fa-run` does with a sweep: check it, list it or run it, and close it with its table."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.sweep import Sweep
from fa_runner.errors import SetupError
from fa_runner.jobs.display import Display
from fa_runner.jobs.launch import Launcher
from fa_runner.jobs.notebook_bar import in_notebook
from fa_runner.jobs.preflight import Preflight
from fa_runner.jobs.rank_watch import ranks_watched
from fa_runner.jobs.repeat import comparison_with, require_new_place
from fa_runner.jobs.tracking import Tracker
from fa_runner.ranks import rank, world_size
from fa_runner.report.background import Drawing
from fa_runner.report.comparison import compare
from fa_runner.report.layout import Layout
from fa_runner.report.paper import lay_out
from fa_runner.report.publish import write_report
from fa_runner.report.tables import data_table
from fa_runner.report.terminal import print_comparison
from fa_runner.report.words import counted
from fa_runner.store.runs import Run, find_runs


class Ending(NamedTuple):
    status: int
    folders: Sequence[Path] = ()  # of the sweep's runs


def carry_out(
    hydra: Hydra, sweep: Sweep, import_path: list[str], drawing: Drawing, original: Run | None
) -> Ending:
    """`original` is the run that the sweep's one job repeats."""
    if world_size() > 1 and sweep.launcher != "basic":
        raise SetupError("torchrun cannot be combined with a launcher.")
    has_pipeline = any(job.config.get("parallel") == "pipeline" for job in sweep.jobs)
    with ranks_watched() if has_pipeline and world_size() > 1 else nullcontext():
        return _check_and_run(hydra, sweep, import_path, drawing, original)


def _check_and_run(
    hydra: Hydra, sweep: Sweep, import_path: list[str], drawing: Drawing, original: Run | None
) -> Ending:
    config = sweep.jobs[0].config
    preflight = Preflight(run_here=sweep.launcher != "submitit_slurm")
    jobs = preflight.distinct(sweep.jobs)
    if original:
        require_new_place(original, jobs[0][1].folder())
    if sweep.intervals:
        from fa_runner.jobs import search  # Optuna takes a while to import

        rows = search.plan_rows(sweep, jobs, preflight)
        count = search.count_jobs(rows)
        lines = [row.describe() for row in rows]
    else:
        count = len(jobs)
        lines = [" ".join([preflight.folder_name(own), *job.varied]) for job, own in jobs]

    display = Display(quiet=rank() > 0, brief=count > 1)
    if config["dry_run"]:
        for line in lines:
            display.say(line)
    for note in preflight.about_data:
        display.say(note)
    for note in preflight.about_options:
        display.say(note, style="yellow")
    if config["dry_run"]:
        for subject, wires in preflight.wirings:
            display.say(subject, style="bold")
            display.wiring(wires)
        for line in preflight.about_memory:
            display.say(line)
        display.say(f"{counted(count, 'job')}, all valid. Nothing was trained.")
        return Ending(0)

    launcher = Launcher(hydra, sweep, import_path, display)
    Path(config["output_dir"]).mkdir(parents=True, exist_ok=True)
    if display.brief:  # a single run shows its own wiring
        for note in preflight.about_wiring:
            display.say_once(note)
        display.say("Each layer's signal is in a run's result.json, and dry_run=true lists it.")
    # A launcher's workers print for themselves, and would write over a bar.
    with nullcontext() if sweep.through_hydra else display.sweep(count):
        if sweep.intervals:
            search.search(sweep, rows, launcher, display)
        else:
            launcher.run([job for job, _ in jobs])
    status = 0 if rank() else close_sweep(config, launcher.runs, preflight.about_options, drawing)
    if original and (repeat := launcher.runs[0]):
        display.say("\n".join(["", *comparison_with(original, repeat)]))
    launcher.close()
    return Ending(status, [run.folder for run in launcher.runs if run])


def close_sweep(
    config: Mapping[str, Any], runs: Sequence[Run | None], notes: list[str], drawing: Drawing
) -> int:
    """The exit status. `runs` holds results in memory, which a full disk cannot have lost."""
    output_dir = Path(config["output_dir"])
    display = Display()
    found = find_runs([output_dir])
    found.runs = list({run.folder: run for run in (*found.runs, *filter(None, runs))}.values())
    found.asked_for = [run.folder for run in runs if run]
    if lost := sum(run is None for run in runs):
        found.warnings.append(f"{counted(lost, 'job')} left no result. Repeat the command.")
    if not found.runs:
        return 1
    comparison = compare(found, [*config["tune"], *found.searched_keys])
    if not in_notebook():  # where the result shows itself
        print_comparison(comparison)
    for note in notes:
        display.say(note, style="yellow")
    write_report(comparison, lay_out(comparison, Layout()), output_dir, drawing)
    tracker = Tracker(config["wandb"], output_dir, display.warn)
    if len(found.runs) > 1 and not tracker.serves_an_agent:
        tracker.publish(f"comparison-{output_dir.name}", *data_table(comparison))
    return int(any(run is None or run.status in ("failed", "interrupted") for run in runs))
