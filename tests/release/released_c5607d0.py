"""The commands whose folders commit c5607d0 wrote, and the script that wrote them.

It ran as `python -m release.released_c5607d0` in tests/, with that commit installed.
"""

import contextlib
import itertools
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import fa_runner
from fa_runner.cli.run import main

HERE = Path(__file__).parent
STORED = HERE / "stored_c5607d0"
SHARED = (
    *("--config-dir", str(HERE / "conf")),
    *("epochs=2", "batch_size=64", "checkpoint_seconds=0", "alignment.every=3"),
    *("threads=1", "device=cpu", "wandb.mode=disabled"),
)
_TEXT = "dataset=text dataset.path=letters.txt dataset.context=6 model.width=4"
_TABLE = "dataset=csv dataset.path=table.csv model.hidden=[5,4]"
_MAPS = "dataset=npz dataset.path=maps.npz model=cnn model.channels=[3,3] model.hidden=[4]"
COMMANDS = {
    "text": f"mode=DFA {_TEXT} model.heads=2 model.depth=1",
    "text_heads": f"mode=local {_TEXT} model=gru",
    "classes": f"mode=predsim {_TABLE} dataset.target=kind",
    "amounts": f"mode=NDFA {_TABLE} dataset.target=price",
    "centred": f"mode=DRTP mode.center_targets=true {_TABLE} dataset.target=kind",
    "tangents": f"mode=FDFA {_TABLE} dataset.target=kind preconditioner=kfac",
    "two_passes": f"mode=PEPITA {_TABLE} dataset.target=kind model.dropout=0.2",
    "own_prediction": f"mode=fromHead {_TABLE} dataset.target=kind lr=0.05",
    "search": f"-m mode=FA {_TABLE} dataset.target=kind lr=tag(log,interval(1e-3,1e-1)) "
    "search.trials=2 seed=0,1",
    "stack": f"-m mode=BP {_MAPS} model.norm=none model.activation=tanh seed=0,1 stack=2",
}


def write_data(folder):
    """By arithmetic, so that no library's random stream decides a fingerprint."""
    numbers = np.arange(240 * 48).reshape(240, 48) ** 3 % 1009
    np.savez(folder / "maps.npz", x=numbers.reshape(-1, 1, 6, 8) / 1009, y=numbers[:, 0] // 337)
    letters = "".join("abcde \n"[number % 7] for number in numbers.flatten()[:1300])
    (folder / "letters.txt").write_bytes(letters.encode())
    rows = (
        f"{a / 8},{b / 4 if b % 17 else ''},{('red', 'blue')[c % 2]},{'xyz'[a // 337]},{a / 2 + b}"
        for a, b, c in numbers[:, :3].tolist()
    )
    (folder / "table.csv").write_bytes("\n".join(["a,b,colour,kind,price", *rows, ""]).encode())


def probe(checkpoint):
    """One input for a stored model."""
    shape = checkpoint["input_shape"]
    counted = torch.arange(torch.Size(shape).numel()).view(1, *shape)
    return counted % checkpoint["vocabulary"] if checkpoint["vocabulary"] else counted.float().cos()


class AsTyped(type(Path())):
    """Stays relative, so that the folders name no machine."""

    def absolute(self):
        return self


def stopping(at):
    """Interrupts the command one step into the second epoch of its `at`-th run to get there."""
    from fa_runner.jobs.job import Job

    stepped, arrivals = Job.stepped, itertools.count(1)

    def stop(job, loop, *others):
        stepped(job, loop, *others)
        if loop.progress.step == len(loop.batches.sizes) + 1 and next(arrivals) == at:
            raise KeyboardInterrupt

    return mock.patch.object(Job, "stepped", stop)


def write_folders():
    outputs = {}
    for name, command in COMMANDS.items():
        assert main([*SHARED, *command.split(), f"output_dir=finished/{name}"]) == 0
        with stopping(at=1 + command.startswith("-m")):
            assert main([*SHARED, *command.split(), f"output_dir=interrupted/{name}"]) == 130
        for kept in (*Path().glob(f"*/{name}/runs"), *Path().glob(f"*/{name}/searches")):
            shutil.copytree(kept, STORED / kept, ignore=shutil.ignore_patterns(".*"))
        for folder in Path("finished", name, "runs").iterdir():
            inputs = probe(torch.load(folder / "checkpoint.pt"))
            outputs[folder.name] = fa_runner.load_model(folder)(inputs)[0].tolist()
    return outputs


if __name__ == "__main__":
    STORED.mkdir()
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        mock.patch("fa_runner.config.resolve.Path", AsTyped),
        mock.patch("fa_runner.jobs.job._SAVING_SHARE", 1e9),
    ):
        write_data(Path())
        lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in write_folders().items()]
    (STORED / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
