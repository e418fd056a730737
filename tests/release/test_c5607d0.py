"""What commit c5607d0 stored opens whole."""

import csv
import json
import shutil

import pytest
import torch
from commands import read_checkpoint, read_results
from nets import assert_same
from release.released_c5607d0 import COMMANDS, HERE, SHARED, STORED, probe, write_data

import fa_runner
from fa_runner.cli import report

every_command = pytest.mark.parametrize("name", COMMANDS)
# A user's whole-pass rule may have met the same noise twice; validation had a part in the scaling.
CORRECTED = ["own_prediction", "stack"]
unchanged = pytest.mark.parametrize("name", [name for name in COMMANDS if name not in CORRECTED])


@pytest.fixture
def rerun(fa_run, tmp_path, repeats_count):
    def run(name, state, *more):
        write_data(tmp_path)
        shutil.copytree(STORED / state / name, tmp_path / "old")
        return fa_run(*SHARED, *COMMANDS[name].split(), *more, into=tmp_path / "old")

    return run


@unchanged
def test_finished_runs_are_skipped_and_left_as_they_are(rerun, name):
    outcome, old = rerun(name, "finished"), STORED / "finished" / name
    assert outcome.status == 0, outcome.err
    assert outcome.out.count("already finished") == len(outcome.results) == len(read_results(old))
    for path in (*old.glob("runs/*/*"), *old.glob("searches/*")):
        assert (outcome.folder / path.relative_to(old)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", CORRECTED)
@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_corrected_runs_are_new_ones_beside_the_old(rerun, name, state):
    outcome, old = rerun(name, state), STORED / state / name
    assert (outcome.status, len(outcome.results)) == (0, 2 * len(read_results(old))), outcome.err
    assert sorted(row["loop revision"] for row in outcome.table) == ["0", "1"]
    for path in old.glob("runs/*/*"):
        assert (outcome.folder / path.relative_to(old)).read_bytes() == path.read_bytes()


@every_command
def test_init_from_gives_the_stored_scores(fa_run, tmp_path, repeats_count, name):
    write_data(tmp_path)
    old = read_results(STORED / "finished" / name)[-1]
    words = [*SHARED, *COMMANDS[name].split()]
    words = [w for w in words if not w.startswith(("epochs", "-m", "seed", "lr", "search"))]
    new = fa_run(*words, "epochs=0", "seed=3", f"init_from={old['folder']}").result
    for key in ("test_loss", "val_loss"):
        assert new[key] == pytest.approx(old[key], rel=1e-4)


@unchanged
def test_interrupted_runs_end_as_they_did(rerun, name):
    outcome = rerun(name, "interrupted")
    assert "resuming after epoch 1 and 1 step" in outcome.out, outcome.err
    both = outcome.results, read_results(STORED / "finished" / name)
    ordered = (sorted(results, key=lambda r: (r["seed"], r["lr"])) for results in both)
    for new, old in zip(*ordered, strict=True):
        assert (new["seed"], new["lr"], new["wiring"]) == (old["seed"], old["lr"], old["wiring"])
        assert new["test_loss"] == pytest.approx(old["test_loss"], rel=1e-3)
        assert_same(read_checkpoint(new)["rule"], read_checkpoint(old)["rule"], 1e-3)


@every_command
def test_stored_models_load_and_compute_as_they_did(name, monkeypatch):
    monkeypatch.syspath_prepend(HERE / "conf")
    outputs = json.loads((STORED / "outputs.json").read_bytes())
    for result in read_results(STORED / "finished" / name):
        model, inputs = fa_runner.load_model(result["folder"]), probe(read_checkpoint(result))
        fa_runner.attach(model, "BP", example=inputs)  # in place of a rule's own prediction
        assert_same(model(inputs)[0], torch.tensor(outputs[result["folder"].name]), 1e-5)


@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_stored_runs_are_reported(state, tmp_path, monkeypatch):
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    assert report.main([str(STORED / state), "--out", str(tmp_path)]) == 0
    with (tmp_path / "comparison.csv").open(encoding="utf-8") as file:
        modes = [row["mode"] for row in csv.DictReader(file)]
    assert sorted(modes) == sorted(c.split("mode=")[1].split()[0] for c in COMMANDS.values())
