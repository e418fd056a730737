"""The two promises, held against what commit 8573b82 wrote and computed."""

import csv
import json
import pydoc
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from commands import USER_CONF, read_checkpoint, read_metrics, read_results
from nets import assert_same
from release import program
from release.released import COMMANDS, HERE, NAMED, SHARED, write_data

import fa_runner
from fa_runner import results
from fa_runner.cli import report
from fa_runner.cli.run import main

STORED = HERE / "stored"
every_folder = pytest.mark.parametrize("name", COMMANDS)


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text(encoding="utf-8"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("runs/*/[!.]*")}


def assert_holds(actual, expected, tolerance, where=()):
    """Later releases may add keys to a mapping, and other CPUs round differently."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(actual[key], value, tolerance, (*where, key))
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_holds(*pair, tolerance, (*where, index))
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), where
    else:
        assert actual == expected, where


@pytest.fixture
def rerun(fa_run, tmp_path):
    def run(name, state=None):
        write_data(tmp_path)
        if state:
            shutil.copytree(STORED / state / name, tmp_path / "old")
        centred = ["mode.center_targets=true"] * ("DRTP" in COMMANDS[name])  # the upgrade step
        return fa_run(*SHARED, *COMMANDS[name].split(), *centred, into=tmp_path / "old")

    return run


@every_folder
def test_a_finished_run_is_skipped_and_left_as_it_is(rerun, name):
    outcome = rerun(name, "finished")
    assert (outcome.status, "already finished" in outcome.out) == (0, True), outcome.err
    assert contents(outcome.folder) == contents(STORED / "finished" / name)


@every_folder
@pytest.mark.parametrize("state", ["interrupted", None])
def test_a_resumed_or_new_run_ends_as_it_did(rerun, name, state):
    outcome = rerun(name, state)
    (old,) = read_results(STORED / "finished" / name)
    new = outcome.result
    assert ("resuming after epoch 1" in outcome.out) == bool(state)
    if state or name != "streamed":  # whose fingerprint did not cover the pixels
        assert new["folder"].name == old["folder"].name
    kept = ("status", "test_loss", "val_loss", "best_epoch", "epochs", "wiring", "output_layers")
    assert_holds(new, {key: old[key] for key in kept}, 1e-3)
    timeless = [
        {key: value for key, value in record.items() if key.endswith(("step", "epoch", "loss"))}
        for record in read_metrics(old)
    ]
    assert_holds(read_metrics(new), timeless, 1e-3)
    before, after = read_checkpoint(old), read_checkpoint(new)
    assert before.keys() <= after.keys()
    assert before["progress"].keys() <= after["progress"].keys()
    assert before["model"].keys() == after["model"].keys()
    assert_same(after["rule"], before["rule"], 1e-3, equal_nan=True)


@every_folder
def test_a_stored_model_loads_and_predicts_as_it_did(name, monkeypatch):
    monkeypatch.syspath_prepend(USER_CONF)
    (result,) = read_results(STORED / "finished" / name)
    shape = read_checkpoint(result)["input_shape"]
    inputs = torch.arange(torch.Size(shape).numel()).float().cos().view(1, *shape)
    outputs = fa_runner.load_model(result["folder"])(inputs)[0].tolist()
    assert_holds(outputs, stored("outputs")[name], 1e-5)


def test_stored_runs_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    assert report.main([str(STORED), "--out", str(tmp_path)]) == 0
    with (tmp_path / "comparison.csv").open(encoding="utf-8") as file:
        losses = [float(row["test_loss"]) for row in csv.DictReader(file)]
    finished = [read_results(folder)[0] for folder in (STORED / "finished").iterdir()]
    assert sorted(losses) == sorted(result["test_loss"] for result in finished)


@pytest.mark.parametrize("command", NAMED)
def test_configs_keep_their_folder_names_and_targets(command, capsys):
    """If this fails because a key was added, list it in `ADDED_KEYS`."""
    # The best recipe has changed, and the released one goes on under another name.
    assert main(["--cfg", *command.replace("best_cifar10", "quick_cifar10").split()]) == 0
    configs = list(yaml.safe_load_all(capsys.readouterr().out))
    for config in configs:  # DRTP's defaults have changed
        if config["mode"]["name"] == "DRTP" and "experiment=drtp" not in command:
            config["mode"]["center_targets"] = True
            default = "experiment" not in command and config["optimizer"]["name"] == "adam"
            rates = {"digits": 3e-3, "mnist": 1e-2, "fashion_mnist": 1e-2} if default else {}
            config["lr"] = rates.get(config["dataset"]["name"], config["lr"])
    expected = stored("configs")[command]
    assert [results.run_name(config, "fingerprint") for config in configs] == expected["names"]
    assert all(pydoc.locate(path) for path in expected["targets"] if path.startswith("fa_runner"))


def test_best_cifar10_still_takes_every_key_of_its_released_recipe(capsys):
    assert main(["--cfg", "-m", "experiment=quick_cifar10,best_cifar10", "mode=DRTP"]) == 0
    released, present = map(results.flatten, yaml.safe_load_all(capsys.readouterr().out))
    assert released.keys() - present.keys() == {"lr_scale"}  # which has keys of its own now


def test_a_released_program_gives_the_same_values():
    assert_holds(json.loads(json.dumps(program.run())), stored("program"), 1e-5)


def test_the_stored_files_name_no_machine():
    for path in STORED.glob("*/*/runs/*/checkpoint.pt"):
        config = torch.load(path, weights_only=True)["config"]
        assert config == json.loads(path.with_name("result.json").read_bytes())["config"]
        assert not any(Path(str(v)).is_absolute() for v in results.flatten(config).values())
