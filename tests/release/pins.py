"""A short run of each part that has a revision, and what it gives today.

After raising a revision or changing a default, run `python -m release.pins` in tests/. It refuses
to pin another result under the same identity.
"""

import contextlib
import hashlib
import io
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
from commands import read_metrics, read_results
from release.released_b74b44a import with_relative_paths, write_data
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fa_runner.cli.run import main
from fa_runner.files import CONF
from fa_runner.store.format import mean_angle, settings_of

PINNED = Path(__file__).with_name("pinned.json")
SHARED = ("epochs=2", "batch_size=100", "threads=1", "device=cpu", "wandb.mode=disabled")


def choices(group):
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


# Adam would hide a wrong factor on a gradient, and would magnify each CPU's own rounding.
_SGD = "subset=200 optimizer=sgd lr=0.05"
_MLP = "model.hidden=[12,11,10]"
_CONV = "model.channels=[10,10] model.hidden=[10]"
_MODELS = {
    "cnn": _CONV,
    "wide_cnn": f"{_CONV} model.first_pool=2",
    "gru": "model.width=4",
    "lstm": "model.width=4",
    "hebb_cnn": "model.width=2",
    "lenet": "dataset=folder dataset.path=images dataset.image_size=16 subset=null",
    "small_cnn": "dataset=folder dataset.path=images dataset.image_size=12 subset=null",
    "mlp": _MLP,
    "resnet20": "model.width=2",
    "resnet56": "model.width=1 model.depth=8",
    "topology": "model.spec=CONV_2_3_1_1_FC_8_FC_10",
    "transformer": "model.width=4",
    "vit": "model.width=4",
    "hf": "model.arch=vit dataset=folder dataset.path=images subset=null",
    "timm": "model.arch=test_convnext model.pretrained=false dataset=folder dataset.path=images "
    "dataset.image_size=32 subset=null",
    "torchvision": "model.arch=squeezenet1_1 dataset=folder dataset.path=images "
    "dataset.image_size=32 subset=null lr=1e-3",
}
_REPEATING = "dataset.context=6 dataset.group=none"  # both texts repeat themselves
_DATA = {
    "csv": f"{_MLP} dataset.path=table.csv dataset.target=price subset=null",
    "npz": f"{_MLP} dataset.path=rows.npz",
    "folder": f"model=mlp {_MLP} dataset.path=images subset=null",
    "text": f"dataset.path=letters.txt {_REPEATING} model.width=4 subset=null",
    "synth_regression": f"{_MLP} dataset.train_samples=400 dataset.test_samples=100",
    "synth_classification": f"{_MLP} dataset.train_samples=400 dataset.test_samples=100",
}
_REVIEWS = "dataset=csv dataset.path=reviews.csv dataset.text_column=text dataset.target=label"
COMMANDS = [
    *(f"{_SGD} {_MLP} mode={mode}" for mode in choices("mode")),
    *(f"{_SGD} {_CONV} model=cnn mode={mode}" for mode in ("FA", "DRTP", "predsim", "PC", "FF")),
    *(
        f"{_SGD} mode=BP model={model} {_MODELS.get(model, '')}".strip()
        for model in choices("model")
        if model != "custom"
    ),
    f"{_SGD} mode=BP model.width=16 model.depth=8",
    f"{_SGD} mode=DFA model=hf model.arch=bert {_REVIEWS} subset=null",
    f"{_SGD} mode=BP model=hf model.arch=gpt2 dataset=text dataset.path=plays.txt "
    f"{_REPEATING} subset=null",
    *(f"{_SGD} dataset={name} {words}" for name, words in _DATA.items()),
    *(f"subset=200 {_MLP} optimizer={name}" for name in choices("optimizer")),
    *(f"{_SGD} {_MLP} scheduler={name}" for name in choices("scheduler")),
    f"{_SGD} {_MLP} preconditioner=kfac",
    f"{_SGD} {_MLP} dataset.flip=true dataset.crop=1 model.dropout=0.2 label_smoothing=0.1",
    f"{_SGD} {_MLP} mode.noise_std=0.5 mode.error_bits=3 mode.weight_bits=4 clip_norm=0.5",
]


_LIBRARIES = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}


def outcome_of(command, folder):
    """Run in a folder that `write_data` has filled."""
    norms = []

    def note_gradients(optimizer, args, kwargs):
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        norms.append([float(gradient.norm()) for gradient in gradients if gradient is not None])

    with (
        with_relative_paths(),
        register_optimizer_step_pre_hook(note_gradients),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        assert main([*SHARED, *command.split(), f"output_dir={folder}"]) == 0, command
    (result,) = read_results(folder)
    settings = json.dumps(settings_of(result["config"]), sort_keys=True).encode()
    losses = [record["train/loss"] for record in read_metrics(result) if "train/loss" in record]
    angle = mean_angle(result["initial_angles"], result["output_layers"], "gradient")
    library = _LIBRARIES.get(result["model"])
    return {
        "identity": [*result["revisions"].values(), hashlib.sha256(settings).hexdigest()[:8]],
        "library": library and f"{library} {version(library)}",  # which draws the new weights
        "losses": [round(loss, 6) for loss in (*losses, result["test_loss"])],
        "gradients": [float(f"{norm:.5g}") for norm in (norms[-1][0], sum(norms[-1]))],
        "angle": round(angle or 0, 3),
    }


def has_moved(now, pinned):
    """By more than another CPU's rounding would move it."""
    return not (
        now["losses"] == pytest.approx(pinned["losses"], rel=3e-4)
        and now["gradients"] == pytest.approx(pinned["gradients"], rel=1e-2)
        and now["angle"] == pytest.approx(pinned["angle"], abs=0.1)
    )


if __name__ == "__main__":
    before = json.loads(PINNED.read_bytes())
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        mock.patch("fa_runner.report.publish.charts", lambda comparison: []),
    ):
        write_data(Path())
        found = {command: outcome_of(command, f"out{at}") for at, command in enumerate(COMMANDS)}
    for command, now in found.items():
        if all(now[key] == before.get(command, {}).get(key) for key in ("identity", "library")):
            if has_moved(now, before[command]):
                sys.exit(f"This result has moved, and no revision has: {command}")
            found[command] = before[command]
    lines = [f"{json.dumps(command)}: {json.dumps(now)}" for command, now in found.items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
