"""`fa-report`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import fa_runner
from fa_runner.cli.failure import exit_status
from fa_runner.config.schema import require_tunable
from fa_runner.errors import SetupError
from fa_runner.report.comparison import compare
from fa_runner.report.publish import print_comparison, write_report
from fa_runner.report.runs import find_runs


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "fa-report",
        description="Make tables and plots from the run folders under each DIR.",
        epilog="example: fa-report outputs/mnist outputs/cifar --tune lr,mode.gain --out paper",
    )
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, help="where to write (default: the first DIR)")
    parser.add_argument(
        "--tune",
        metavar="KEYS",
        help="keys whose best values are chosen on the validation set, separated by commas, or "
        "'none' for a row per value (default: the runs' own `tune`, which is lr)",
    )
    parser.add_argument("--version", action="version", version=f"fa-runner {fa_runner.__version__}")
    flags = parser.parse_args(argv)
    return exit_status(lambda: _report(flags.folders, flags.out or flags.folders[0], flags.tune))


def _report(folders: list[Path], out: Path, tune: str | None) -> int:
    for folder in folders:
        if not folder.is_dir():
            raise SetupError(f"{folder} is not a folder.")
    runs, warnings = find_runs(folders)
    if not runs:
        cause = warnings[0] if warnings else "Give the output_dir of an fa-run."
        raise SetupError(f"No runs under {', '.join(map(str, folders))}. {cause}")
    if tune is None:
        keys = list(
            dict.fromkeys(key for run in runs for key in run.result["config"].get("tune", []))
        )
    else:
        keys = [key.strip() for key in tune.split(",") if key.strip() not in ("", "none")]
    require_tunable(keys, [run.result["config"] for run in runs])
    comparison = compare(runs, keys, warnings)
    print_comparison(comparison)
    write_report(comparison, out)
    return 0
