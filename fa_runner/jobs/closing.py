"""The end of `fa-run`: the table on the screen, on disk and in W&B."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fa_runner.jobs.display import Display
from fa_runner.jobs.tracking import Tracker
from fa_runner.report.comparison import compare
from fa_runner.report.layout import Layout, lay_out
from fa_runner.report.publish import write_report
from fa_runner.report.runs import Run, find_runs
from fa_runner.report.tables import data_table
from fa_runner.report.terminal import print_comparison


def close_sweep(
    config: Mapping[str, Any], names: list[str], known: Mapping[str, dict[str, Any]]
) -> int:
    """The exit status. `known` holds results in memory, which a full disk cannot have lost."""
    output_dir, display = Path(config["output_dir"]), Display()
    found = find_runs([output_dir])
    runs = {run.folder.name: run for run in found.runs}
    runs |= {name: Run(output_dir / "runs" / name, result) for name, result in known.items()}
    if not runs:
        return 1
    found.runs = list(runs.values())
    comparison = compare(found, config["tune"])
    print_comparison(comparison)
    write_report(comparison, lay_out(comparison, Layout()), output_dir)
    if len(runs) > 1:
        tracker = Tracker(config["wandb"], output_dir, display.warn)
        tracker.start(name=f"comparison-{output_dir.name}", job_type="comparison")
        tracker.log_table("comparison", *data_table(comparison))
        tracker.finish({}, exit_code=0)
    statuses = [runs[name].status if name in runs else "failed" for name in names]
    return int(any(status in ("failed", "interrupted") for status in statuses))
