"""A run is not reused once a file that the user's code reads has changed."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from commands import read_results

import fa_runner

NET = """
import torch
from pathlib import Path
from torch import nn

def from_text():
    return int((Path(__file__).parent / ("width" + ".txt")).read_text())

def from_c():
    from safetensors.torch import load_file
    return int(load_file(f"{{Path.cwd()}}/width.safetensors")["width"])

def from_c_alone():
    from safetensors import safe_open
    with safe_open(Path.cwd() / "width.{{}}".format("safetensors"), "pt") as file:
        return int(file.get_tensor("width"))

{on_import}

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, {width}), nn.Linear({width}, 10))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * {scale}
"""
MINE = ("-m", "mode=BP", "model=custom", "model._target_=reading_net.Net", "batch_size=700")


@pytest.fixture
def project(fa_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    monkeypatch.syspath_prepend(tmp_path)

    def write(on_import="", width="2", scale="1"):
        Path("reading_net.py").write_text(NET.format(on_import=on_import, width=width, scale=scale))

    yield write
    sys.modules.pop("reading_net", None)


def set_width(width):
    Path("width.txt").write_text(str(width))
    sys.modules.pop("reading_net", None)  # as a new command would


@pytest.mark.parametrize(
    "reading",
    [
        {"width": "from_text()"},
        {"on_import": "WIDTH = from_text()", "width": "WIDTH"},
        {"scale": "(from_text() if self.calls > 2 else 1)"},
    ],
    ids=["built", "imported", "trained"],
)
def test_a_changed_file_makes_a_new_run_and_undoing_it_finds_the_first(fa_run, project, reading):
    project(**reading)
    set_width(2)
    folder = fa_run(*MINE).folder
    set_width(3)
    changed = fa_run(*MINE, into=folder)
    assert [result["status"] for result in changed.results] == ["finished"] * 2
    assert len({result["test_loss"] for result in changed.results}) == 2
    assert "width.txt" in changed.out
    for width in (3, 2):
        set_width(width)
        assert "skipped" in fa_run(*MINE, into=folder).out


@pytest.mark.parametrize(
    "reading", [{"width": "from_c_alone()"}, {"on_import": "WIDTH = from_c()", "width": "WIDTH"}]
)
def test_a_loader_in_c_is_seen_and_another_seed_is_not_averaged(fa_run, project, reading):
    save_file = pytest.importorskip("safetensors.torch").save_file
    project(**reading)
    save_file({"width": torch.tensor(2)}, "width.safetensors")
    folder = fa_run(*MINE).folder
    save_file({"width": torch.tensor(3)}, "width.safetensors")
    del sys.modules["reading_net"]
    assert [row["n"] for row in fa_run(*MINE, "seed=1", into=folder).table] == ["1", "1"]


def test_a_run_without_a_record_is_skipped_unless_a_file_is_newer(fa_run, project):
    project(width="from_text()")
    set_width(2)
    first = fa_run(*MINE)
    path = first.result["folder"] / "result.json"
    result = json.loads(path.read_text())
    del result["files"]
    path.write_text(json.dumps(result))
    assert "skipped" in fa_run(*MINE, into=first.folder).out
    later = time.time() + 60
    os.utime("width.txt", (later, later))
    refused = fa_run(*MINE, into=first.folder)
    assert "has no record of what it read" in " ".join(refused.err.split())


def test_a_log_of_the_codes_own_is_no_input(fa_run, project):
    project(scale="bool(Path('log').write_text(Path('log').read_text() + '.'))")
    Path("log").touch()
    folder = fa_run(*MINE).folder
    Path("log").write_text("cleared")
    assert "skipped" in fa_run(*MINE, into=folder).out


def make_net():
    width = int(Path("sizes").joinpath("width").read_text())
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 2))


def test_compare_sees_a_computed_path(project):
    x = torch.randn(60, 4)
    given = {"model": make_net, "dataset": (x, (x[:, 0] > 0).long()), "lr": 0.01, "epochs": 1}
    Path("sizes").mkdir()
    for width in (2, 3, 3, 2):
        Path("sizes/width").write_text(str(width))
        fa_runner.compare("BP", **given, output_dir="out", wandb={"mode": "disabled"})
    assert sorted(result["parameters"] for result in read_results("out")) == [16, 23]
