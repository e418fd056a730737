"""The end of `fa-run`: the table on the screen, on disk and in W&B."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fa_runner.jobs.display import Display
from fa_runner.jobs.tracking import Tracker
from fa_runner.report.captions import counted
from fa_runner.report.comparison import compare
from fa_runner.report.layout import Layout, lay_out
from fa_runner.report.publish import write_report
from fa_runner.report.tables import data_table
from fa_runner.report.terminal import print_comparison
from fa_runner.store.runs import Run, find_runs


def close_sweep(config: Mapping[str, Any], runs: Sequence[Run | None], notes: list[str]) -> int:
    """The exit status. `runs` holds results in memory, which a full disk cannot have lost."""
    output_dir, display = Path(config["output_dir"]), Display()
    found = find_runs([output_dir])
    found.runs = list({run.folder: run for run in (*found.runs, *filter(None, runs))}.values())
    if lost := sum(run is None for run in runs):
        found.warnings.append(f"{counted(lost, 'job')} left no result. Repeat the command.")
    if not found.runs:
        return 1
    comparison = compare(found, [*config["tune"], *found.searched_keys])
    print_comparison(comparison)
    for note in notes:
        display.say(note, style="yellow")
    write_report(comparison, lay_out(comparison, Layout()), output_dir)
    tracker = Tracker(config["wandb"], output_dir, display.warn)
    if len(found.runs) > 1 and not tracker.serves_an_agent:
        tracker.publish(f"comparison-{output_dir.name}", *data_table(comparison))
    return int(any(run is None or run.status in ("failed", "interrupted") for run in runs))
