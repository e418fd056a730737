"""A project that is moved keeps its runs."""

import shutil
from pathlib import Path

import pytest
import torch
from tiny_published import HF, LAYERS, TABLE, save_text_model, save_tokenizer, write_table

import fa_runner
from fa_runner.cli import probe
from fa_runner.jobs.job import Job
from fa_runner.store.moves import relocated

TUNE = ("mode=shallow", *HF, *TABLE, "dataset.tokenizer=m", "alignment.every=0")
NET = """import torch
def net(widths):
    width = int(open(widths).read())
    layers = torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)
"""


@pytest.fixture
def move(fa_run, tmp_path, monkeypatch):
    """Enters a project, and gives the function that moves it."""
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    def move(how=shutil.move):
        monkeypatch.chdir(tmp_path)
        how(tmp_path / "here", tmp_path / "far" / "there")
        monkeypatch.chdir(tmp_path / "far" / "there")

    return move


def save_bert():
    save_tokenizer()
    save_text_model("SequenceClassification", "bert", **LAYERS)
    write_table()


def test_fine_tuning_is_skipped_joined_probed_and_repeated_after_a_move(fa_run, move):
    save_bert()
    onward = (*TUNE, "init_from=out")
    fa_run(*TUNE, into=Path("out"))
    fa_run(*onward, into=Path("onward"))
    move()
    assert "already finished" in fa_run(*onward, into=Path("onward")).out
    assert probe.main(["out"]) == 0
    assert "result is the same" in fa_run("--repeat", "onward").out
    both = fa_run("-m", *TUNE, "seed=0,1", into=Path("out"))
    assert (both.out.count("already finished"), [row["n"] for row in both.table]) == (1, ["2"])


def test_a_copied_project_resumes_but_not_from_other_weights(fa_run, move, monkeypatch):
    save_bert()
    command = (*TUNE, "epochs=2", "checkpoint_seconds=0")
    save = Job.save

    def stop(*args):
        save(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Job, "save", stop)
        assert fa_run(*command, into=Path("out")).status == 130
    move(shutil.copytree)
    resumed = fa_run(*command, into=Path("out"))
    assert ("resuming" in resumed.out, resumed.result["status"]) == (True, "finished")
    save_text_model("SequenceClassification", "bert", **LAYERS)
    assert len(fa_run(*command, into=Path("out")).table) == 2


def test_a_folder_that_was_named_after_a_models_path_is_found(fa_run, move):
    save_bert()
    folder = fa_run(*TUNE, into=Path("out")).result["folder"]
    folder.rename(folder.with_name(f"{folder.name[:-10]}0123456789"))
    move()
    assert "0123456789: already finished" in fa_run(*TUNE, into=Path("out")).out


@pytest.mark.parametrize("content", [b"", None])
def test_damaged_or_missing_frozen_weights_are_written_again(fa_run, content):
    save_bert()
    first = fa_run(*TUNE)
    path = first.result["folder"] / "frozen.pt"
    path.unlink() if content is None else path.write_bytes(content)
    assert "trained again" in fa_run(*TUNE, into=first.folder).out
    fa_runner.load_model(first.folder)


def test_an_absolute_path_among_a_users_options_moves_along(fa_run, move, tmp_path, monkeypatch):
    (tmp_path / "sized_net.py").write_text(NET)
    monkeypatch.syspath_prepend(tmp_path)
    Path("width.txt").write_text("3")

    def run(*words):
        own = "model=custom", "model._target_=sized_net.net", "batch_size=700"
        return fa_run("-m", *own, f"+model.widths={Path.cwd()}/width.txt", *words, into=Path("out"))

    run()
    move()
    assert fa_runner.load_model("out")(torch.zeros(1, 64)).shape == (1, 10)
    both = run("seed=0,1")
    assert (both.out.count("already finished"), [row["n"] for row in both.table]) == (1, ["2"])


def test_files_that_stayed_behind_are_not_replaced_by_their_namesakes(tmp_path):
    for project in ("old", "new"):
        (tmp_path / project).mkdir()
        (tmp_path / project / "w.pt").touch()
    paths = [str(tmp_path / "old" / name) for name in ("w.pt", "log.txt")]
    paths += ["w.pt", "\0"]
    config = {"output_dir": str(tmp_path / "old" / "out"), "paths": list(paths)}
    found = relocated({"config": config}, tmp_path / "new" / "out" / "runs" / "a")
    assert found["config"]["paths"] == paths
