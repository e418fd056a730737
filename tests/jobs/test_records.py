"""What a run records of how it was made."""

import shlex
import sys
from importlib.metadata import packages_distributions, version
from pathlib import Path

import numpy as np
import pytest
from commands import QUICK
from tiny_published import HF, LAYERS, TABLE, save_text_model, save_tokenizer, write_table

from fa_runner.jobs.provenance import invocation

SMALL = ("model.hidden=[4]", "batch_size=700")


def save_rows(name, rows):
    numbers = np.random.default_rng(0).random((200, 20))[:rows]
    np.savez(name, x=numbers, y=np.arange(rows) % 2)
    return "dataset=npz", f"dataset.path={name}"


def test_the_sizes_are_those_of_the_splits(fa_run):
    data = fa_run(*SMALL, *save_rows("all.npz", 200)).result["data"]
    assert (data["sizes"], data["unit"]) == ({"train": 144, "val": 16, "test": 40}, "samples")
    without = fa_run(*SMALL, *save_rows("all.npz", 200), "val_fraction=0").result["data"]
    assert without["sizes"] == {"train": 160, "val": 0, "test": 40}


def test_the_sizes_leave_out_what_init_from_was_trained_on(fa_run):
    first = fa_run(*SMALL, *save_rows("half.npz", 100))
    second = fa_run(*SMALL, *save_rows("all.npz", 200), f"init_from={first.folder}")
    left = 40 - second.result["data"]["sizes"]["test"]
    assert f"Left out: {left} of 40 test samples" in second.out


def test_a_running_text_is_counted_in_windows(fa_run):
    Path("t.txt").write_text("".join(np.random.default_rng(0).choice(list("abcdefgh"), 2000)))
    words = "mode=BP", "dataset=text", "dataset.path=t.txt", "dataset.context=20", "model.width=4"
    data = fa_run(*words).result["data"]
    assert data["unit"] == "windows"
    assert 95 <= sum(data["sizes"].values()) <= 100


def test_each_run_of_a_search_has_its_command(fa_run):
    words = ["-m", *SMALL, "lr=interval(1e-3,1e-2)", "search.trials=2", "seed=0,1"]
    outcome = fa_run(*words)
    assert len(outcome.results) == 3
    for result in outcome.results:
        typed = ["fa-run", *QUICK, *words, f"output_dir={outcome.folder}"]
        assert shlex.split(result["command"]) == typed
        assert result["versions"]["optuna"] == version("optuna")


def test_what_is_given_to_the_environment_is_in_no_file(fa_run):
    outcome = fa_run(*SMALL, "+hydra.job.env_set.MY_PIN=hunter2", "+vars.hub_token=hunter2")
    assert "+hydra.job.env_set.MY_PIN=<hidden>" in shlex.split(outcome.result["command"])
    files = [path for path in outcome.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    ("word", "stored"),
    [
        ("+dataset.API_KEY=abc", "+dataset.API_KEY=<hidden>"),
        ("+dataset.login={user:me,password:abc}", "+dataset.login=<hidden>"),
        (
            "+dataset.url=s3://me:abc@bucket/x?sig=abc",
            "+dataset.url=s3://<hidden>@bucket/x?<hidden>",
        ),
        ("hydra.launcher.setup=['export A=abc']", "hydra.launcher.setup=<hidden>"),
        ("hydra.launcher.n_jobs=2", None),
        ("hydra/launcher=joblib", None),
        ("dataset.tokenizer=gpt2", None),
        ("+model.pad_token_id=0", None),
    ],
)
def test_only_secrets_are_left_out_of_the_command(word, stored):
    assert shlex.split(invocation([word], Path(), [])["command"]) == [stored or word]


def test_the_versions_are_those_of_the_libraries_that_the_run_uses(fa_run):
    save_tokenizer()
    save_text_model("SequenceClassification", "bert", **LAYERS)
    write_table()
    tuned = fa_run("mode=shallow", *HF, *TABLE).result["versions"]
    for name in ("transformers", "tokenizers", "pandas", "numpy", "torch"):
        assert tuned[name] == version(name)
    assert not {"transformers", "pandas", "timm"} & set(fa_run(*SMALL).result["versions"])


def test_so_are_those_of_a_users_own_code(fa_run, tmp_path, monkeypatch):
    installed = tmp_path / "site" / "lab_nets-1.2.3.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: lab_nets\nVersion: 1.2.3\n")
    (installed / "top_level.txt").write_text("labnet\n")
    (tmp_path / "site" / "labnet.py").write_text(
        "import yaml\nfrom torch import nn\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"
        "def unused(): import snntorch\n"
    )
    (tmp_path / "site" / "snntorch.py").write_text("")  # only has the name of a package
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "snntorch", raising=False)
    monkeypatch.setattr("fa_runner.jobs.provenance._providers", packages_distributions)
    found = fa_run("mode=BP", "model=custom", "model._target_=labnet.net").result["versions"]
    assert (found["lab-nets"], found["pyyaml"]) == ("1.2.3", version("pyyaml"))
    assert "snntorch" not in found
