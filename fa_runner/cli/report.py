"""`fa-report`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import fa_runner
from fa_runner.cli.failure import exit_status
from fa_runner.config.settings import require_tunable
from fa_runner.errors import SetupError
from fa_runner.report.comparison import compare
from fa_runner.report.layout import Layout
from fa_runner.report.paper import lay_out
from fa_runner.report.publish import write_report
from fa_runner.report.selection import Selection
from fa_runner.report.terminal import print_comparison, print_paper_table
from fa_runner.store.runs import Found, find_runs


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
        type=_keys,
        help="keys whose best values are chosen on the validation set, separated by commas, or "
        "'none' for a row per value (default: the runs' own `tune`, and what was searched)",
    )
    parser.add_argument(
        "--baseline",
        metavar="MODE",
        help="the mode that the others are compared with (default: BP)",
    )
    rows = parser.add_argument_group("the rows of all tables and figures (each may be repeated)")
    for flag, form, text in (
        ("--only", "KEY=A,B", "keep the rows with these values, in this order"),
        ("--without", "KEY=A,B", "leave out the rows with these values"),
        ("--rename", "OLD=NEW", "give a rule, data set, model or setting another name"),
    ):
        rows.add_argument(flag, metavar=form, action="append", default=[], help=text)
    paper = parser.add_argument_group("the layout of paper.tex and paper.md")
    paper.add_argument(
        "--rows", metavar="KEYS", type=_keys, help="the keys that go down (default: mode)"
    )
    across = "the keys that go across (default: dataset, model and what was swept)"
    paper.add_argument("--columns", metavar="KEYS", type=_keys, help=across)
    paper.add_argument(
        "--value",
        type=_keys,
        help="one or more of test_<metric>, val_<metric>, vs_<baseline>, lr, flops, step_bytes, "
        "activation_bytes, rule_bytes, gradient_angle, delta_angle, weight_angle, "
        "preconditioned_angle and projection (default: the test score)",
    )
    parser.add_argument("--version", action="version", version=f"fa-runner {fa_runner.__version__}")
    flags = parser.parse_args(argv)
    layout = Layout(flags.rows, flags.columns, flags.value)
    out = flags.out or flags.folders[0]

    def as_asked() -> int:
        selection = Selection.of_flags(flags.only, flags.without, flags.rename)
        return report(flags.folders, out, flags.tune, layout, flags.baseline, selection)

    return exit_status(as_asked)


def _keys(text: str) -> list[str]:
    return [key.strip() for key in text.split(",") if key.strip() not in ("", "none")]


def runs_under(folders: list[Path]) -> Found:
    for folder in folders:
        if not folder.is_dir():
            raise SetupError(f"{folder} is not a folder.")
    found = find_runs(folders)
    if not found.runs:
        cause = found.warnings[0] if found.warnings else "Give the output_dir of an fa-run."
        raise SetupError(f"No runs under {', '.join(map(str, folders))}. {cause}")
    return found


def report(
    folders: list[Path],
    out: Path,
    tune: list[str] | None,
    layout: Layout,
    baseline: str | None,
    selection: Selection | None = None,
) -> int:
    found = runs_under(folders)
    configs = [run.result["config"] for run in found.runs]
    if tune is None:
        tune = list(dict.fromkeys(key for config in configs for key in config.get("tune", [])))
        tune += found.searched_keys
    else:
        require_tunable(tune, configs)
    comparison = compare(found, tune, baseline, selection)
    for_paper = lay_out(comparison, layout)
    if layout == Layout():
        print_comparison(comparison)
    else:
        print_paper_table(for_paper, comparison)
    write_report(comparison, for_paper, out)
    return 0
