"""What is recorded is what ran: edited code, swapped targets, and options with no effect."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import USER_CONF
from nets import assert_same

from fa_runner.store.revisions import REVISIONS

NET = """from torch import nn
def Net():
    {note}
    {imports}
    return nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))
"""
MINE = ("-m", "mode=BP", "model=custom", "model._target_=own_nets.nets.Net", "batch_size=700")
SMALL = ("model.hidden=[4]", "batch_size=700")


@pytest.fixture
def edit(fa_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_nets").mkdir()

    def forget():
        for name in [name for name in sys.modules if name.startswith("own_nets")]:
            del sys.modules[name]

    def write(width, note="pass", imports="from .sizes import WIDTH"):
        (tmp_path / "own_nets" / "nets.py").write_text(NET.format(note=note, imports=imports))
        (tmp_path / "own_nets" / "sizes.py").write_text(f"WIDTH = {width}")
        forget()  # as a new command would
        importlib.invalidate_caches()

    yield write
    forget()


def test_runs_of_edited_code_are_new_runs_in_rows_of_their_own(fa_run, edit):
    edit(2)
    folder = fa_run(*MINE).folder
    edit(2, note='"""Only words."""\n    pass  # and a comment')
    assert "skipped" in fa_run(*MINE, into=folder).out
    edit(3)  # in a module that the target's imports
    edited = fa_run(*MINE, "seed=0,1", into=folder)
    assert "skipped" not in edited.out
    assert sorted(result["parameters"] for result in edited.results) == [160, 235, 235]
    assert sorted(row["n"] for row in edited.table) == ["1", "2"]
    assert "The code of model=custom changed" in edited.out
    assert fa_run(*MINE, "seed=0,1", into=folder).out.count("skipped") == 2
    edit(2)
    undone = fa_run(*MINE, "seed=0,1", into=folder)
    assert (undone.out.count("skipped"), [row["n"] for row in undone.table]) == (1, ["2", "2"])


@pytest.mark.parametrize(
    "loading",
    [
        "importlib.import_module('own_nets.sizes')",
        "importlib.import_module(f'own_nets.{name}')",
        "importlib.import_module('.' + name, __package__)",
        "__import__('.'.join(['own_nets', name]), fromlist=[''])",
    ],
)
def test_so_is_an_edit_to_a_module_that_is_loaded_by_its_name(fa_run, edit, loading):
    def write(width):
        edit(width, f"import importlib; name = 'sizes'; WIDTH = {loading}.WIDTH", imports="pass")

    write(2)
    folder = fa_run(*MINE).folder
    write(2)
    assert "skipped" in fa_run(*MINE, into=folder).out
    write(3)
    assert [row["n"] for row in fa_run(*MINE, "seed=1", into=folder).table] == ["1", "1"]


def test_so_is_an_edit_to_an_expression_of_hundreds_of_terms(fa_run, edit):
    for last in (2, 3):
        edit("0 + " * 600 + str(last))
        outcome = fa_run(*MINE, into=Path("out"))
    assert [result["status"] for result in outcome.results] == ["finished"] * 2


def test_a_new_version_alone_trains_nothing_again(fa_run, monkeypatch):
    folder = fa_run(*SMALL).folder
    monkeypatch.setattr("fa_runner.__version__", "99.0")
    monkeypatch.setattr("fa_runner.jobs.job.versions", lambda *_: {"fa-runner": "99.0"})
    assert "skipped" in fa_run(*SMALL, into=folder).out
    assert [row["n"] for row in fa_run(*SMALL, "seed=1", into=folder).table] == ["2"]


@pytest.mark.parametrize(
    ("part", "owner", "again"),
    [
        ("rules.DFA", "mode", ["DFA"]),
        ("rules.PC", None, []),
        ("models.mlp", "model", ["BP", "DFA"]),
        ("models.cnn", None, []),
        ("data.digits", "dataset", ["BP", "DFA"]),
        ("training.schedules.linear", "loop", ["BP", "DFA"]),
        ("loop", "loop", ["BP", "DFA"]),
    ],
)
def test_a_revision_trains_again_the_runs_that_have_that_part(
    fa_run, monkeypatch, part, owner, again
):
    command = ("-m", *SMALL, "mode=BP,DFA")
    folder = fa_run(*command).folder
    monkeypatch.setitem(REVISIONS, part, REVISIONS.get(part, 1) + 1)
    outcome = fa_run(*command, into=folder)
    assert sorted(row["mode"] for row in outcome.table) == sorted(["BP", "DFA", *again])
    said = (folder / "comparison.md").read_text(encoding="utf-8")
    assert said.count(f"has corrected its {owner} since it ran") == len(again)


@pytest.mark.parametrize(
    "words", ["mode=FA mode.layers={fc1:dfa}", "mode=DFA mode._target_=user_code.Noisier"]
)
def test_so_does_that_of_a_second_rule_or_of_a_base_class(fa_run, monkeypatch, words):
    own = ("mode.noise_std=1", "mode.distribution=xavier", "mode.noise_mean=0.03")
    command = ("--config-dir", USER_CONF, *SMALL, *words.split(), *own)
    folder = fa_run(*command).folder
    monkeypatch.setitem(REVISIONS, "rules.DFA", REVISIONS.get("rules.DFA", 1) + 1)
    assert len(fa_run(*command, into=folder).results) == 2


def test_two_of_our_own_targets_get_two_folders_and_two_rows(fa_run, tmp_path):
    (tmp_path / "mode").mkdir()
    (tmp_path / "mode" / "mine.yaml").write_text("_target_: ???")
    command = ("-m", "-cd", str(tmp_path), *SMALL, "mode=mine")
    command += ("mode._target_=fa_runner.rules.FA,fa_runner.rules.DFA",)
    listed = {line.split()[0] for line in fa_run(*command, "dry_run=true").out.splitlines()[:2]}
    outcome = fa_run(*command)
    assert {result["folder"].name for result in outcome.results} == listed
    signals = sorted(result["wiring"][0]["signal"] for result in outcome.results)
    assert (signals, len(outcome.table)) == (["DFA at tap act1", "FA from fc2"], 2)


def test_a_rule_that_a_swept_option_does_not_affect_runs_once(fa_run):
    outcome = fa_run("-m", *SMALL, "mode=BP,FA", "mode.gain=2,3", "mode.seed=5,6")
    assert [result["mode"] for result in outcome.results] == ["BP"] + ["FA"] * 4
    rows = [(row["mode"], row["mode.gain"], row["n"]) for row in outcome.table]
    assert rows == [("BP", "", "1"), ("FA", "2", "2"), ("FA", "3", "2")]
    assert "mode.gain, mode.seed have no effect with mode=BP." in outcome.out


def test_an_option_counts_if_a_rule_of_one_layer_uses_it(fa_run):
    command = ("-m", *SMALL, "mode=BP", "mode.noise_std=1,2", "dry_run=true")
    assert "1 job," in fa_run(*command).out
    assert "2 jobs," in (out := fa_run(*command, "mode.layers={fc2:FA}").out)
    assert "no effect" not in out


def test_fractions_have_no_effect_on_data_with_splits_of_its_own(fa_run, tmp_path):
    random, names = np.random.default_rng(0), ("train", "val", "test")
    splits = {f"x_{s}": random.random((30, 4)) for s in names}
    splits |= {f"y_{s}": np.arange(30) % 3 for s in names}
    np.savez(tmp_path / "own.npz", **splits)
    data = ("dataset=npz", "dataset.path=own.npz", "dataset.test_fraction=0.2,0.5")
    outcome = fa_run("-m", *SMALL, *data, "val_fraction=0.1,0.5,0")
    assert [row["val_fraction"] for row in outcome.table] == ["0", ""]
    assert "no effect with dataset=npz" in outcome.out


def own_rule(name):
    return "--config-dir", USER_CONF, "mode=DFA", f"mode._target_=user_code.{name}", *SMALL


def test_a_rules_own_inner_rule_counts_unless_another_is_given(fa_run):
    relay, backprop = fa_run(*own_rule("Relay"), "lr=0.01"), fa_run("mode=BP", *SMALL, "lr=0.01")
    assert relay.result["config"]["mode"]["inner"] == "BP"
    assert_same(relay.weights, backprop.weights, 1e-5)
    assert fa_run(*own_rule("Relay"), "mode.inner=FA").result["angles"]["fc1"]["gradient"] > 30
    assert backprop.result["config"]["mode"]["inner"] == "FA"  # as stored runs have it


def test_a_rules_own_default_for_a_shared_option_is_never_replaced_unasked(fa_run):
    given = []
    for cause, value in (("noise_std=2.0", 0), ("distribution='uniform'", "xavier")):
        refused = fa_run(*own_rule("Noisier"), *given)
        assert (refused.status, f"Noisier has the default {cause}" in refused.err) == (2, True)
        given.append(f"mode.{cause.partition('=')[0]}={value}")
    trained = fa_run(*own_rule("Noisier"), *given, "mode.noise_mean=0.03").result["folder"]
    again = fa_run("--config-dir", USER_CONF, *SMALL, f"init_from={trained}", "epochs=0")
    assert (again.status, again.result["config"]["mode"]["noise_std"]) == (0, 0)


def test_an_evaluation_says_nothing_of_the_options_that_it_inherits(fa_run):
    again = fa_run(*SMALL, f"init_from={fa_run('mode=BP', *SMALL).folder}", "epochs=0")
    assert (again.status, "no effect" in again.out) == (0, False)
