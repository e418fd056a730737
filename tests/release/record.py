"""Writes stored/. Run it as `python -m release.record` in tests/, with commit 8573b82 installed.

A later release gets a folder and a script of its own; these are never written again.
"""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import yaml
from release import program
from release.released import COMMANDS, HERE, NAMED, SHARED, write_data

import fa_runner
from fa_runner import results
from fa_runner.cli.run import main

STORED = HERE / "stored"


class AsTyped(type(Path())):
    """Stays relative, so that the folders name no machine."""

    def absolute(self):
        return self


def write_folders():
    from fa_runner.training.trainer import Trainer

    run_epoch = Trainer.run_epoch

    def stopped_in_the_second_epoch(trainer, log, on_step):
        def stop(step):
            raise KeyboardInterrupt

        return run_epoch(trainer, log, stop if trainer.progress.epoch else on_step)

    outputs = {}
    for name, command in COMMANDS.items():
        assert main([*SHARED, *command.split(), f"output_dir=finished/{name}"]) == 0
        with mock.patch.object(Trainer, "run_epoch", stopped_in_the_second_epoch):
            assert main([*SHARED, *command.split(), f"output_dir=interrupted/{name}"]) == 130
        for state in ("finished", "interrupted"):
            ignored = shutil.ignore_patterns(".*")
            shutil.copytree(f"{state}/{name}/runs", STORED / state / name / "runs", ignore=ignored)
        (folder,) = Path("finished", name, "runs").iterdir()
        shape = torch.load(folder / "checkpoint.pt")["input_shape"]
        inputs = torch.arange(torch.Size(shape).numel()).float().cos().view(1, *shape)
        outputs[name] = fa_runner.load_model(folder)(inputs)[0].tolist()
    return outputs


def names_and_targets(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["--cfg", *command.split()]) == 0
    configs = list(yaml.safe_load_all(printed.getvalue()))
    flat = [item for config in configs for item in results.flatten(config).items()]
    return {
        "names": [results.run_name(config, "fingerprint") for config in configs],
        "targets": sorted({value for key, value in flat if key.endswith("_target_")}),
    }


if __name__ == "__main__":
    shutil.rmtree(STORED, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_data(Path())
        with mock.patch("fa_runner.cli.resolve.Path", AsTyped):
            values = {"outputs": write_folders()}
        values["configs"] = {command: names_and_targets(command) for command in NAMED}
    values["program"] = program.run()
    for name, content in values.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (STORED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
