"""The text of `fa-run --help`."""

import textwrap
from pathlib import Path

from fa_runner.store.format import GROUPS

_TEXT = """\
usage: fa-run [-m] [--config-dir DIR] [--cfg] [key=value ...]

Train a model with backprop or an alternative to it, and compare the runs.

examples:
  fa-run mode=DRTP dataset=cifar10
  fa-run -m mode=BP,FA,DFA,DRTP lr=3e-4,1e-3,3e-3 seed=0,1,2   each rule at its best rate
  fa-run -m mode=BP,DFA 'lr=tag(log,interval(1e-5,1e-1))' search.trials=20 seed=0,1,2
  fa-run -m experiment=drtp_mnist                              a published table
  fa-run mode=FA dataset=mnist preconditioner=kfac
  fa-run dataset=folder dataset.path=photos model=resnet20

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
  wandb.mode               auto, online, offline, disabled
  search.trials            how many points of the intervals each row tries
  stack                    the most runs of a sweep that train at once (1)
  dry_run=true             check every job, fetch its data, and list it
  mode.*, model.*, ...     as in model.hidden=[500,500]; --cfg lists them all

flags:
  -m, --multirun           sweep over comma-separated values
  -cd, --config-dir DIR    a folder with your own mode/, model/, dataset/ or experiment/
  -c, --cfg                print the config of each job, and stop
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
