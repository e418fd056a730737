"""What commit b74b44a stored opens whole, and only its corrected runs are trained again."""

import csv
import json
import shutil

import pytest
import torch
from commands import read_checkpoint, read_results
from nets import assert_same, in_zoo
from release.released_b74b44a import (
    COMMANDS,
    RAW,
    SHARED,
    STORED,
    probe,
    with_relative_paths,
    write_data,
)

import fa_runner
from fa_runner.cli import report
from fa_runner.store.migrations import format2, migrated_result
from fa_runner.store.runs import Run

CORRECTED = ["pc", "ep", "ff", "cwcomp", "dkp", "deep", "tuned_encoder", "tuned_vision"]
# These take the upgrade step, since their defaults have changed.
AS_BEFORE = dict.fromkeys(["mezo", "tuned_decoder"], "optimizer=adam mode.dropout=true")
OUTPUTS = json.loads((STORED / "outputs.json").read_bytes())
SOME_CHECKPOINT = read_checkpoint(read_results(STORED / "finished" / "bp")[0])
every_command = pytest.mark.parametrize("name", COMMANDS)
unchanged = pytest.mark.parametrize("name", [name for name in COMMANDS if name not in CORRECTED])


@pytest.fixture
def run_on_its_data(fa_run, tmp_path, repeats_count):
    write_data(tmp_path)
    with with_relative_paths():
        yield fa_run


@pytest.fixture
def rerun(run_on_its_data, tmp_path):
    def run(name, state):
        shutil.copytree(STORED / state / name, tmp_path / "old")
        words = [*COMMANDS[name].split(), *AS_BEFORE.get(name, "").split()]
        return run_on_its_data(*SHARED, *words, into=tmp_path / "old")

    return run


def assert_left_as_it_is(old, copy):
    for path in (*old.glob("runs/*/*"), *old.glob("searches/*")):
        assert (copy / path.relative_to(old)).read_bytes() == path.read_bytes()


@unchanged
def test_finished_runs_are_skipped_and_left_as_they_are(rerun, name):
    outcome, old = rerun(name, "finished"), STORED / "finished" / name
    assert outcome.status == 0, outcome.err
    assert outcome.out.count("already finished") == len(outcome.results) == len(read_results(old))
    assert "has corrected" not in outcome.out
    assert_left_as_it_is(old, outcome.folder)


@unchanged
def test_interrupted_runs_end_as_they_did(rerun, name):
    outcome = rerun(name, "interrupted")
    assert "resuming after epoch 1" in outcome.out, outcome.err
    both = outcome.results, read_results(STORED / "finished" / name)
    ordered = (sorted(results, key=lambda r: (r["seed"], r["lr"])) for results in both)
    for new, old in zip(*ordered, strict=True):
        assert (new["seed"], new["lr"], new["wiring"]) == (old["seed"], old["lr"], old["wiring"])
        assert new["format"] == read_checkpoint(new)["format"] == 3
        assert new["test_loss"] == pytest.approx(old["test_loss"], rel=1e-3)
        for part in ("model", "rule"):
            before, after = read_checkpoint(old)[part], read_checkpoint(new)[part]
            assert_same({key: after[key] for key in before}, before, 2e-3)


@pytest.mark.parametrize("name", CORRECTED)
@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_corrected_runs_are_new_ones_beside_the_old(rerun, name, state):
    outcome = rerun(name, state)
    assert (outcome.status, len(outcome.results), len(outcome.table)) == (0, 2, 2), outcome.err
    assert "resuming" not in outcome.out
    assert_left_as_it_is(STORED / state / name, outcome.folder)


@pytest.mark.parametrize(("label", "is_corrected"), [("b", False), ("c", True)])
def test_init_from_onto_other_classes_is_trained_again(
    run_on_its_data, tmp_path, label, is_corrected
):
    """That commit kept the output layer, and its `weights` depended on the model's files alone."""
    (old,) = read_results(STORED / "finished" / "tuned_head")
    table = tmp_path / f"{label}.csv"
    table.write_text((tmp_path / "reviews.csv").read_text().replace(",b\n", f",{label}\n"))
    words = [*COMMANDS["tuned_head"].split(), "dataset.group=none", f"init_from={old['folder']}"]
    new = run_on_its_data(*SHARED, *words, f"dataset.path={table}").result
    assert (new["weights"] != old["weights"]) == is_corrected


@pytest.mark.parametrize(
    ("name", "changes", "is_corrected"),
    [
        ("tuned_head", ["+model.pad_token_id=null", "+model.eos_token_id=[1,2]"], True),
        *in_zoo(
            ("tuned_head", ["+model.eos_token_id=[1,2]"], False),
            ("tuned_decoder", ["+model.eos_token_id=[1,2]"], False),
        ),
    ],
)
def test_a_classifier_that_was_padded_with_token_0_is_trained_again(
    run_on_its_data, name, changes, is_corrected
):
    (old,) = read_results(STORED / "finished" / name)
    new = run_on_its_data(*SHARED, *COMMANDS[name].split(), *changes).result
    assert (new["weights"] != old["weights"]) == is_corrected


@every_command
def test_init_from_gives_the_stored_scores(run_on_its_data, name):
    old = read_results(STORED / "finished" / name)[-1]
    words = [*SHARED, *COMMANDS[name].split()]
    words = [w for w in words if not w.startswith(("epochs", "-m", "seed", "lr", "search"))]
    new = run_on_its_data(*words, "epochs=0", "seed=3", f"init_from={old['folder']}").result
    for key in ("test_loss", "val_loss"):
        assert new[key] == pytest.approx(old[key], rel=1e-4)


@pytest.mark.parametrize("name", ["text", "tuned_decoder"])
def test_a_stored_run_whose_test_part_was_a_copy_is_refused(fa_run, tmp_path, name):
    write_data(tmp_path)
    old = shutil.copytree(STORED / "finished" / name, tmp_path / "old")
    assert "is a copy" in fa_run.error(*SHARED, *COMMANDS[name].split(), into=old)
    assert_left_as_it_is(STORED / "finished" / name, old)


@every_command
def test_stored_models_load_and_compute_as_they_did(name):
    for result in read_results(STORED / "finished" / name):
        output = fa_runner.load_model(result["folder"])(probe(read_checkpoint(result)))
        expected = torch.tensor(OUTPUTS[result["folder"].name])
        assert_same(getattr(output, "logits", output)[0], expected, 1e-5)


@pytest.mark.parametrize("name", RAW)
def test_fine_tuned_models_prepare_raw_data_as_they_did(run_on_its_data, name):
    model = fa_runner.load_model(STORED / "finished" / name, raw=True)
    assert_same(model(RAW[name]).flatten(), torch.tensor(OUTPUTS[name]), 1e-5)


@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_stored_runs_are_reported(state, tmp_path, monkeypatch):
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    names = [name for name in COMMANDS if name != "text"]  # which is scored per character
    assert report.main([*(str(STORED / state / n) for n in names), "--out", str(tmp_path)]) == 0
    with (tmp_path / "comparison.csv").open(encoding="utf-8") as file:
        modes = [row["mode"] for row in csv.DictReader(file)]
    assert sorted(modes) == sorted(COMMANDS[n].split("mode=")[1].split()[0] for n in names)


def test_a_folder_of_a_later_format_is_refused(tmp_path):
    shutil.copytree(STORED / "finished" / "bp", tmp_path / "later")
    (path,) = tmp_path.glob("later/runs/*/result.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format": 4}))
    with pytest.raises(fa_runner.SetupError, match="has format 4, and this release reads up to 3"):
        fa_runner.load_model(path.parent)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("pc", "mode.rate=0.1"),
        ("ff", "mode.label=first_inputs mode.threshold=0.2"),
        ("dkp", "optimizer.weight_decay=0"),
        ("deep", "model.init=pytorch"),
    ],
)
def test_the_upgrade_step_of_a_changed_default_continues_the_old_run(
    run_on_its_data, tmp_path, name, step
):
    old = shutil.copytree(STORED / "interrupted" / name, tmp_path / "old")
    outcome = run_on_its_data(*SHARED, *COMMANDS[name].split(), *step.split(), into=old)
    (finished,) = read_results(STORED / "finished" / name)
    assert "resuming after epoch 1" in outcome.out
    assert outcome.result["test_loss"] == pytest.approx(finished["test_loss"], rel=1e-3)


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("mlp", {"hidden": [4] * depth}) for depth in (0, 1, 2, 3, 4)),
        ("mlp", {"hidden": None, "width": 4, "depth": 4, "norm": "batch"}),
        ("mlp", {"hidden": None, "width": 4, "depth": 4, "norm": "layer"}),
        ("cnn", {"channels": [2, 2], "hidden": [4], "norm": "none"}),
        ("wide_cnn", {"channels": [2, 2], "hidden": [4, 4], "norm": "none"}),
        ("lenet", {}),
        ("small_cnn", {"norm": "none"}),
        ("topology", {"spec": "conv_2_3_1_1_FC_4_FC_4_FC_3"}),
        ("topology", {"spec": "CONV_2_3_1_1_CONV_2_3_1_1_FC_4_FC_4_FC_3"}),
        ("lstm", {"depth": 2}),
        ("gru", {"depth": 3}),
    ],
)
def test_a_stored_model_keeps_the_default_init_just_if_that_has_not_changed(
    kind, options, activation
):
    options = options if kind in ("lstm", "gru") else options | {"activation": activation}
    config = {"model": {"_target_": f"fa_runner.models.{kind}", **options}}
    init = format2.next_checkpoint(SOME_CHECKPOINT | {"config": config}, {})["config"]["model"][
        "init"
    ]
    weights = []
    for each in ("default", "pytorch"):
        torch.manual_seed(0)
        model = getattr(fa_runner.models, kind)((1, 16, 16), 3, init=each, **options)
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert init == ("default" if torch.equal(*weights) else "pytorch")


def dfa_at(*taps):
    return [{"layer": "fc", "kind": "linear", "signal": f"DFA at tap {tap}"} for tap in taps]


@pytest.mark.parametrize(
    ("name", "changes", "settings", "outdated"),
    [
        ("softhebb", {}, {}, []),
        ("softhebb", {"best_epoch": 1}, {}, ["mode"]),
        ("softhebb", {"status": "interrupted"}, {"patience": 2}, ["mode"]),
        ("bp", {}, {"mode": {"name": "mine", "_target_": "mine.Rule"}}, ["mode"]),
        ("bp", {"wiring": dfa_at("relu")}, {"model": {"_target_": "mine.Net"}}, []),
        ("bp", {"wiring": dfa_at("fc", "lif")}, {"model": {"_target_": "mine.Net"}}, ["model"]),
        ("bp", {"wiring": dfa_at("fc:input")}, {"model": {"_target_": "mine.Net"}}, []),
        ("bp", {"wiring": dfa_at("fc")}, {}, []),
    ],
)
def test_a_stored_run_is_outdated_only_if_it_may_have_had_the_fault(
    name, changes, settings, outdated
):
    (old,) = read_results(STORED / "finished" / name)
    result = migrated_result(old | changes | {"config": old["config"] | settings}, old["folder"])
    assert Run(old["folder"], result).outdated == outdated
