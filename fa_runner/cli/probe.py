"""`fa-probe`"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import fa_runner
from fa_runner.cli.failure import exit_status
from fa_runner.cli.report import report, runs_under
from fa_runner.errors import SetupError, first_line
from fa_runner.files import write_text
from fa_runner.report.layout import Layout
from fa_runner.report.text import one_line
from fa_runner.store.format import PROBES, strict_json


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "fa-probe",
        description="Measure what each tap of each finished run under DIR has learned. Writes "
        "probes.json into the run's folder, and the report again into the first DIR.",
    )
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path)
    parser.add_argument("--data-dir", help="where the data lies now (default: the run's data_dir)")
    parser.add_argument("--version", action="version", version=f"fa-runner {fa_runner.__version__}")
    flags = parser.parse_args(argv)
    return exit_status(lambda: _probe(flags.folders, flags.data_dir))


def _probe(folders: list[Path], data_dir: str | None) -> int:
    runs = [run for run in runs_under(folders).runs if run.status == "finished"]
    if not runs:
        raise SetupError(f"No run under {', '.join(map(str, folders))} has finished.")
    from fa_runner.jobs.probes import backprop_for, probe  # torch takes a while to import

    sys.path.append(str(Path.cwd()))  # for a user's own model or rule
    failures = 0
    for run in runs:
        print(one_line(run.folder.name), flush=True)
        try:
            taps = probe(run, backprop_for(run, runs), data_dir)
        except (SetupError, OSError) as error:
            print(f"  not probed: {first_line(error)}", file=sys.stderr)
            failures += 1
            continue
        write_text(run.folder / PROBES, strict_json(taps, indent=1))
        for tap, found in taps.items():
            values = (f"{key} {'–' if it is None else f'{it:.4g}'}" for key, it in found.items())
            print(f"  {tap:<{max(map(len, taps))}}  {'  '.join(values)}")
    return report(folders, folders[0], None, Layout(), None) or int(failures > 0)
