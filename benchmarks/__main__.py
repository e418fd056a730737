"""python -m benchmarks [device=cuda] [name ...]"""

import os
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    fine_tuning,
    overhead,
    pipelines,
    profiles,
    resident,
    scaling,
    speedups,
    stacks,
    steps,
)
from benchmarks.workloads import Bench
from fa_runner.jobs.machine import choose_device, describe_device

ALL = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(
            steps.epochs,
            steps.conv,
            steps.biotorch,
            steps.pcx,
            steps.pcx_vgg,
            steps.rules,
            steps.heads,
        ),
        *(steps.angles, steps.kfac, profiles.profiles),
        *(stacks.stacked_command, stacks.stacked_training, stacks.stacked_steps, stacks.operators),
        *(scaling.costs, scaling.counting, scaling.startup, scaling.sweep, scaling.samples),
        *(resident.resident_resnet, resident.resident_fine_tuning),
        *(overhead.attached, overhead.resnet_epochs, overhead.every_rule),
        *(fine_tuning.fine_tuning, pipelines.pipelines),
        *(speedups.step_speedups, speedups.process_speedups),
    )
}

os.environ["WANDB_ERROR_REPORTING"] = "false"
device = next((word[7:] for word in sys.argv[1:] if word.startswith("device=")), "cpu")
names = [word for word in sys.argv[1:] if not word.startswith("device=")] or list(ALL)
if unknown := set(names) - set(ALL):
    sys.exit(f"Unknown benchmark {', '.join(unknown)}. Choose from: {', '.join(ALL)}.")
hardware = describe_device(choose_device(device))
print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
print("| What | Measured | Target | | Detail |\n|---|---|---|---|---|")
with tempfile.TemporaryDirectory() as folder:
    bench = Bench(Path(folder), device)
    for name in names:
        ALL[name](bench)
