"""The two promises, held against what commit 8573b82 wrote and computed."""

import csv
import json
import pydoc
import shutil
from pathlib import Path

import pytest
import torch
from commands import USER_CONF, read_checkpoint, read_metrics, read_results
from nets import assert_same
from release import program
from release.released import COMMANDS, HERE, SHARED, write_data

import fa_runner
from fa_runner.cli import report
from fa_runner.store.format import flatten

STORED = HERE / "stored"
every_folder = pytest.mark.parametrize("name", COMMANDS)
# Validation had a part in their scaling, their targets were not scaled, or their code is unknown.
CORRECTED = ["f3", "regression", "own_code", "images", "streamed"]
# The first has copies on both sides of its split. The others' fingerprints were taken otherwise.
UNSAFE_STARTS = {
    "f3": "trained on the whole validation set",
    **dict.fromkeys(["regression", "own_code", "streamed"], "cannot be found as it was"),
}
UPGRADE_STEPS = {"conv": ["mode.center_targets=true"], "muon": ["optimizer.weight_decay=0.01"]}
unchanged = pytest.mark.parametrize("name", [name for name in COMMANDS if name not in CORRECTED])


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
        return fa_run(
            *SHARED, *COMMANDS[name].split(), *UPGRADE_STEPS.get(name, ()), into=tmp_path / "old"
        )

    return run


@unchanged
def test_a_finished_run_is_skipped_and_left_as_it_is(rerun, name):
    outcome = rerun(name, "finished")
    assert (outcome.status, "already finished" in outcome.out) == (0, True), outcome.err
    assert contents(outcome.folder) == contents(STORED / "finished" / name)


@pytest.mark.parametrize("name", CORRECTED)
def test_a_corrected_run_is_a_new_one_beside_the_old(rerun, name):
    outcome, old = rerun(name, "finished"), STORED / "finished" / name
    assert (outcome.status, len(outcome.results)) == (0, 2), outcome.err
    assert sorted(row["loop revision"] for row in outcome.table) == ["0", "1"]
    for path in old.glob("runs/*/*"):
        assert (outcome.folder / path.relative_to(old)).read_bytes() == path.read_bytes()


@every_folder
def test_init_from_gives_the_stored_scores(fa_run, tmp_path, name):
    write_data(tmp_path)
    (old,) = read_results(STORED / "finished" / name)
    words = [word for word in (*SHARED, *COMMANDS[name].split()) if word != "epochs=2"]
    words += ["epochs=0", "seed=3", f"init_from={old['folder']}"]
    if name in UNSAFE_STARTS:
        assert UNSAFE_STARTS[name] in fa_run.error(*words)
        words.append("dataset.group=none")
    new = fa_run(*words).result
    assert new["test_loss"] == pytest.approx(old["test_loss"], rel=1e-4)
    if old["val_loss"] is None:
        assert new.get("val_loss") is None
    elif name != "streamed":  # whose fingerprint did not cover the pixels
        assert new["val_loss"] == pytest.approx(old["val_loss"], rel=1e-4)


def test_a_later_seed_joins_the_row_of_a_stored_run(fa_run, rerun):
    folder = rerun("kp", "finished").folder
    outcome = fa_run(*SHARED, *COMMANDS["kp"].split(), "seed=1", into=folder)
    assert [row["n"] for row in outcome.table] == ["2"]


@unchanged
@pytest.mark.parametrize("state", ["interrupted", None])
def test_a_resumed_or_new_run_ends_as_it_did(rerun, name, state):
    outcome = rerun(name, state)
    (old,) = read_results(STORED / "finished" / name)
    new = outcome.result
    assert ("resuming after epoch 1" in outcome.out) == bool(state)
    assert not state or new["folder"].name == old["folder"].name
    kept = ("status", "test_loss", "val_loss", "best_epoch", "epochs", "wiring", "output_layers")
    assert_holds(new, {key: old[key] for key in kept}, 1e-3)
    timeless = [
        {key: value for key, value in record.items() if key.endswith(("step", "epoch", "loss"))}
        for record in read_metrics(old)
    ]
    assert_holds(read_metrics(new), timeless, 1e-3)
    before, after = read_checkpoint(old), read_checkpoint(new)
    assert before.keys() - {"optimizer", "kfac"} <= after.keys()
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


def test_the_targets_that_stored_configs_name_are_still_there():
    named = {path for command in stored("configs").values() for path in command["targets"]}
    assert all(pydoc.locate(path) for path in named if path.startswith("fa_runner"))


def test_a_released_program_gives_the_same_values():
    assert_holds(json.loads(json.dumps(program.run())), stored("program"), 1e-5)


def test_the_stored_files_name_no_machine():
    for path in STORED.glob("*/*/runs/*/checkpoint.pt"):
        config = torch.load(path, weights_only=True)["config"]
        assert config == json.loads(path.with_name("result.json").read_bytes())["config"]
        assert not any(Path(str(v)).is_absolute() for v in flatten(config).values())
