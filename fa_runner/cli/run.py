"""`fa-run`: its arguments and its help. Heavy imports wait until the configs are checked."""

import argparse
import contextlib
import gc
import re
import shlex
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra.core.utils import env_override

import fa_runner
from fa_runner.cli.failure import exit_status
from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.overrides import with_nulls
from fa_runner.config.repeat import Original
from fa_runner.config.sources import start_hydra
from fa_runner.config.sweep import Sweep, plan_sweep
from fa_runner.errors import SetupError
from fa_runner.files import CONF
from fa_runner.jobs.process import (
    RankLost,
    Terminated,
    importing,
    new_output_dir,
    process_group,
    program,
    sigterm_interrupts,
)
from fa_runner.jobs.provenance import invocation
from fa_runner.jobs.tracking import under_agent
from fa_runner.report.background import Drawing
from fa_runner.store.format import GROUPS

_TEXT = """\
usage: fa-run [-m] [--config-dir DIR] [--cfg] [key=value ...]
       fa-run --repeat RUN_FOLDER [key=value ...]

Train a model with backprop or an alternative to it, and compare the runs.

examples:
  fa-run mode=DRTP dataset=cifar10
  fa-run -m mode=BP,FA,DFA,DRTP lr=search seed=0,1,2           each rule at its best rate
  fa-run -m mode=FA,DFA lr=search 'mode.gain=interval(0.5,2)' search.trials=30
  fa-run -m experiment=drtp_mnist                              a published table
  fa-run mode=FA dataset=mnist preconditioner=kfac
  fa-run dataset=folder dataset.path=photos model=resnet20
  fa-run model=hf model.arch=distilbert/distilgpt2 dataset=text dataset.path=plays.txt

choices:
{choices}

settings:
  lr, epochs, batch_size   the defaults suit the data set, the optimizer and the rule
  seed                     weights, validation split, batch order and feedback
  loss                     auto, ce, bce, mse
  val_fraction             share of the training set that picks the epoch and rate (0.1)
  device                   auto, cpu, cuda, cuda:N
  precision                fp32, tf32, bf16
  data_dir                 where data sets are downloaded to (data)
  output_dir               a new folder under outputs/; give an old one to continue it
  alignment.every          steps between measurements of the angles; 0 is off
  alignment.samples        samples for the angles; by default, what a step has room for
  wandb.mode               auto, online, offline, disabled
  search.trials            how many settings each row tries (10 for lr=search)
  stack                    the most runs of a sweep that train at once (auto)
  parallel                 under torchrun: data, or pipeline for a part on each rank
  dry_run=true             check and list every job, and show its wiring
  mode.*, model.*, ...     as in model.hidden=[500,500]; --cfg lists them all

flags:
  -m, --multirun           sweep over comma-separated values
  -cd, --config-dir DIR    a folder with your own mode/, model/, dataset/ or experiment/
  -c, --cfg                print the config of each job, and stop
  --repeat RUN_FOLDER      train a stored run again, and compare the results
  --version, -h, --help
"""


def usage(folders: list[Path]) -> str:
    lines = []
    for group in (*GROUPS, "experiment"):
        names = {path.stem for folder in folders for path in (folder / group).glob("*.y*ml")}
        listed = " ".join(sorted(names, key=str.lower))
        lines.append(
            textwrap.fill(listed, 88, initial_indent=f"  {group:<16}", subsequent_indent=" " * 18)
        )
    return _TEXT.format(choices="\n".join(lines))


_FOLDER = re.compile(r"\+*(output_dir|hydra\.(run|sweep)\.dir)=")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        return exit_status(lambda: _run(arguments))
    except KeyboardInterrupt:
        return 130
    finally:
        if argv is None:  # the process is about to end, and need not collect all of torch first
            gc.freeze()


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("fa-run", usage="see fa-run --help", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-c", "--cfg", action="store_true")
    parser.add_argument("--repeat", type=Path)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="store_true")
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise SetupError(_about_flag(unknown[0], arguments))
    if flags.repeat and flags.multirun:
        raise SetupError("--repeat trains one run, so it takes no -m.")
    flags.overrides = [with_nulls(word, under_agent()) for word in flags.overrides]
    if flags.cfg:
        # Hydra's spelling is `--cfg job`.
        flags.overrides = [word for word in flags.overrides if word != "job"]
    return flags


def _about_flag(flag: str, arguments: list[str]) -> str:
    key, equals, value = flag.lstrip("-").partition("=")
    following = arguments[arguments.index(flag) + 1 :][:1] if flag in arguments else []
    if not equals and following and not re.search(r"^-\D|=", following[0]):
        value = following[0]
    if not value or key.startswith("config-"):
        return f"Unknown flag {flag}. See fa-run --help."
    hint = f"Settings have no dashes: write {key.replace('-', '_')}={value}."
    if under_agent():
        hint += "\nIn the W&B sweep's file, put `command: [fa-run, '${args_no_hyphens}']`."
    return hint


def _run(arguments: list[str]) -> int:
    flags = _parse(arguments)
    folders = [flags.config_dir.resolve()] if flags.config_dir else []
    if flags.help or flags.version:
        print(usage([CONF, *folders]) if flags.help else f"fa-runner {fa_runner.__version__}")
        return 0
    hydra = start_hydra(flags.config_dir)
    original = Original.at(flags.repeat) if flags.repeat else None
    with process_group():
        sweep = _plan(hydra, flags, original)
        if flags.cfg:
            print(yaml.safe_dump_all([job.config for job in sweep.jobs], sort_keys=False), end="")
            return 0
        working_dir = Path.cwd()
        if original:  # the user's code and relative paths are found as they were then
            folders += filter(None, [original.place("config_dir")])
            working_dir = original.place("working_dir") or working_dir
        import_path = [str(folder) for folder in (*folders, working_dir, Path.cwd())]
        sys.path += [place for place in dict.fromkeys(import_path) if place not in sys.path]
        started_as = program(arguments)
        sweep.record(invocation([*(started_as or ()), *arguments], working_dir, folders))
        # Before torch is imported, since it reads CUDA_VISIBLE_DEVICES and OMP_NUM_THREADS once.
        environment = {} if sweep.launcher == "submitit_slurm" else sweep.environment
        try:
            with Drawing() as drawing, sigterm_interrupts(), env_override(environment):
                with importing():
                    from fa_runner.jobs.command import carry_out

                repeated = original.run if original else None
                with contextlib.chdir(working_dir):
                    return carry_out(hydra, sweep, import_path, drawing, repeated).status
        except KeyboardInterrupt as interruption:
            if started_as:
                kept = [word for word in arguments if not _FOLDER.match(word)]
                folder = f"output_dir={sweep.jobs[0].config['output_dir']}"
                command = shlex.join([*started_as, *kept, folder])
                print(f"\nInterrupted. To go on from here:\n{command}", file=sys.stderr)
            if isinstance(interruption, RankLost):
                return 1
            return 143 if isinstance(interruption, Terminated) else 130


def _plan(hydra: Hydra, flags: argparse.Namespace, original: Original | None) -> Sweep:
    try:
        if original:
            return original.plan(hydra, flags.overrides, new_output_dir())
        return plan_sweep(hydra, flags.overrides, flags.multirun, new_output_dir())
    except RecursionError:
        raise SetupError("A value in the config or the command is nested too deeply.") from None
