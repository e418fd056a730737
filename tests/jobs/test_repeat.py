"""fa-run --repeat."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import USER_CONF, read_checkpoint, read_results
from nets import assert_same, in_zoo
from release import released_b74b44a

from fa_runner.cli.run import main
from fa_runner.store.revisions import REVISIONS

SMALL = ("model.hidden=[4]", "batch_size=700")
RELEASE = Path(released_b74b44a.__file__).parent
NET = """from torch import nn
def net(widths, limit, names):
    assert limit == float("inf") and names == {{1: "a"}}
    width = int(open(widths).read()) + {more}
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_trial_of_a_search_is_trained_again_into_a_new_folder(fa_run, capsys, monkeypatch):
    first = fa_run("-m", *SMALL, "lr=interval(1e-3,1e-2)", "search.trials=2", "seed=4")
    stored, before = first.results[1], contents(first.folder)
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    assert main(["--repeat", str(stored["folder"])]) == 0
    printed = capsys.readouterr().out
    (new,) = read_results(*Path("outputs").iterdir())
    assert new["folder"].name == new["repeat_of"] == stored["folder"].name
    assert_same(read_checkpoint(new)["model"], read_checkpoint(stored)["model"], 0)
    assert "The result is the same" in printed
    assert ("differ" in printed, "no effect" in printed) == (False, False)
    assert contents(first.folder) == before


def test_own_code_is_found_from_anywhere_and_no_yaml_is_read(fa_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project, path = tmp_path / "project", list(sys.path)
    (project / "conf" / "model").mkdir(parents=True)
    (project / "conf" / "repeated_net.py").write_text(NET.format(more=0))
    choice = "_target_: repeated_net.net\nwidths: width.txt\nlimit: .inf\nnames: {1: a}\n"
    (project / "conf" / "model" / "mine.yaml").write_text(choice)
    (project / "width.txt").write_text("3")

    def command(*words, **options):
        monkeypatch.setattr(sys, "path", list(path))
        try:
            return fa_run(*words, **options)
        finally:
            sys.modules.pop("repeated_net", None)

    monkeypatch.chdir(project)
    stored = command("-cd", "conf", "model=mine", "batch_size=700", into=Path("out")).result
    monkeypatch.chdir(tmp_path)
    moved = project.rename(tmp_path / "moved")
    (moved / "conf" / "model" / "mine.yaml").write_text("[not: yaml")
    same = command("--repeat", "moved/out", into=Path("again"))
    assert same.result["test_loss"] == stored["test_loss"]
    (moved / "conf" / "repeated_net.py").write_text(NET.format(more=10))
    edited = command("--repeat", "moved/out")
    assert f"test_loss {stored['test_loss']:.6g} → {edited.result['test_loss']:.6g}" in edited.out
    assert "code of model:" in edited.out


def test_other_data_versions_and_revisions_are_named(fa_run, monkeypatch):
    numbers = np.random.default_rng(0).random((60, 20))
    for name, rows in (("a.npz", numbers), ("same.npz", numbers), ("other.npz", 1 - numbers)):
        np.savez(name, x=rows, y=np.arange(60) % 2)
    folder = fa_run(*SMALL, "dataset=npz", "dataset.path=a.npz").result["folder"]
    assert "differ" not in fa_run("--repeat", str(folder), "dataset.path=same.npz").out
    stored = json.loads((folder / "result.json").read_text())
    stored["versions"]["torch"] = "1.0"
    stored["command"] = "touch executed"
    (folder / "result.json").write_text(json.dumps(stored))
    monkeypatch.setitem(REVISIONS, "rules.DFA", 7)
    printed = fa_run("--repeat", str(folder), "dataset.path=other.npz").out
    for line in ("version of torch: 1.0 → ", "revision of mode: 1 → 7", "  data: "):
        assert line in printed
    assert not Path("executed").exists()


def test_what_would_be_no_repeat_is_refused(fa_run, tmp_path):
    first = fa_run("-m", *SMALL, "seed=0,1")
    folder, before = str(first.results[0]["folder"]), contents(first.folder)
    copy = shutil.copytree(first.folder, tmp_path / "copy")
    for place in (first.folder, copy):
        assert "Give another output_dir" in fa_run.error("--repeat", folder, into=place)
    for word in ("seed=7", "lr=0.5", "mode=BP", "model.activation=copy", "hydra/launcher=joblib"):
        assert "cannot change" in fa_run.error("--repeat", folder, word)
    assert "one value" in fa_run.error("--repeat", folder, "threads=1,2")
    assert "no dataset.path" in fa_run.error("--repeat", folder, "dataset.path=x")
    assert "no -m" in fa_run.error("--repeat", folder, "-m")
    assert "holds 2 runs" in fa_run.error("--repeat", str(first.folder))
    assert "no run's folder" in fa_run.error("--repeat", "nowhere")
    assert contents(first.folder) == before
    damaged = next(copy.glob("runs/*/result.json"))
    damaged.write_text("{")
    assert "damaged" in fa_run.error("--repeat", str(damaged))


QUICKEST = ["stored/kp", "stored_c5607d0/search", "stored_b74b44a/deep"]
OTHERS = [f"{path.parts[-3]}/{path.name}" for path in sorted(RELEASE.glob("stored*/finished/*"))]


@pytest.mark.parametrize(
    "name", [*QUICKEST, *in_zoo(*((name,) for name in OTHERS if name not in QUICKEST))]
)
@pytest.mark.usefixtures("repeats_count")
def test_a_run_of_an_earlier_release_ends_as_it_did_or_the_cause_is_named(fa_run, tmp_path, name):
    released_b74b44a.write_data(tmp_path)
    release, run = name.split("/")
    stored = read_results(RELEASE / release / "finished" / run)[0]
    own_code = USER_CONF if release == "stored" else str(RELEASE / "conf")
    epochs = f"epochs={stored['config']['epochs']}"  # in place of the fixture's
    outcome = fa_run("--repeat", str(stored["folder"]), "-cd", own_code, epochs)
    is_same = outcome.result["test_loss"] == pytest.approx(stored["test_loss"], rel=1e-3)
    causes = ("revision of", "  data: ", "pretrained weights: ")
    assert is_same or (name not in QUICKEST and any(cause in outcome.out for cause in causes))
    assert "version of fa-runner: 0." in outcome.out
