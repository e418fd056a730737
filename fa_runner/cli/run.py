"""`fa-run`. Heavy imports wait until the configs are known to be good."""

import argparse
import secrets
import shlex
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import yaml

import fa_runner
from fa_runner.cli.failure import exit_status
from fa_runner.cli.usage import usage
from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.sources import CONF, start_hydra
from fa_runner.config.sweep import Sweep, plan_sweep
from fa_runner.errors import SetupError
from fa_runner.jobs.launch import Terminated, launch, process_group, sigterm_interrupts


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        return exit_status(lambda: _run(arguments))
    except KeyboardInterrupt:
        return 130


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("fa-run", usage="see fa-run --help", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-c", "--cfg", action="store_true")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="store_true")
    flags = parser.parse_intermixed_args(arguments)
    if flags.cfg:
        # Hydra's spelling is `--cfg job`.
        flags.overrides = [word for word in flags.overrides if word != "job"]
    return flags


def _run(arguments: list[str]) -> int:
    flags = _parse(arguments)
    folders = [flags.config_dir.resolve()] if flags.config_dir else []
    if flags.help or flags.version:
        print(usage([CONF, *folders]) if flags.help else f"fa-runner {fa_runner.__version__}")
        return 0
    hydra = start_hydra(flags.config_dir)
    with process_group():
        sweep = plan_sweep(hydra, flags.overrides, flags.multirun, _new_output_dir())
        if flags.cfg:
            print(yaml.safe_dump_all(sweep.jobs, sort_keys=False), end="")
            return 0
        import_path = [str(folder) for folder in (*folders, Path.cwd())]
        sys.path += [place for place in import_path if place not in sys.path]
        try:
            with sigterm_interrupts():
                return _train(hydra, sweep, import_path)
        except KeyboardInterrupt as interruption:
            kept = [word for word in arguments if not word.startswith("output_dir=")]
            command = shlex.join(["fa-run", *kept, f"output_dir={sweep.jobs[0]['output_dir']}"])
            print(f"\nInterrupted. To go on from here:\n{command}", file=sys.stderr)
            return 143 if isinstance(interruption, Terminated) else 130


def _new_output_dir() -> str:
    name = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}-{secrets.token_hex(3)}"
    if "torch" not in sys.modules:
        return name
    from fa_runner.ranks import from_first_rank

    return from_first_rank(lambda: name)


def _train(hydra: Hydra, sweep: Sweep, import_path: list[str]) -> int:
    from fa_runner.jobs.closing import close_sweep
    from fa_runner.jobs.preflight import check_jobs
    from fa_runner.ranks import rank, world_size

    if world_size() > 1 and sweep.launcher != "basic":
        raise SetupError("torchrun cannot be combined with a launcher.")
    names = check_jobs(sweep.jobs, run_here=sweep.launcher != "submitit_slurm")
    first = sweep.jobs[0]
    if first["dry_run"]:
        for name, overrides in zip(names, sweep.varied, strict=True):
            print(name, *overrides)
        print(f"{len(names)} job{'s' * (len(names) > 1)}, all valid. Nothing was trained.")
        return 0
    Path(first["output_dir"]).mkdir(parents=True, exist_ok=True)
    known = dict(zip(names, launch(hydra, sweep, import_path), strict=False))
    return close_sweep(first, names, known) if rank() == 0 else 0
