"""Run folders whose numbers are made up, and fa-report on them."""

import csv
import itertools
import json

import pytest

from fa_runner.cli.report import main
from fa_runner.store.format import LOSS, Scoring


@pytest.fixture
def add(tmp_path):
    count = itertools.count()

    def run(mode="BP", seed=0, test=90.0, val=90.0, lr=0.1, under="a", config=None, **changes):
        groups = {group: {"name": group[0]} for group in ("dataset", "model", "optimizer")}
        result = {
            **{"format": 2, "status": "finished", "error": None, "mode": mode, "seed": seed},
            **{"dataset": "d", "model": "m", "code": {}, "versions": {"fa-runner": "1"}},
            **{
                "test_accuracy": test,
                "val_accuracy": val,
                "test_loss": 1.0,
                "val_loss": val and 1.0,
            },
            "angles": {"a": {"gradient": 40}, "b": {"gradient": 60}, "out": {"gradient": 0}},
            "output_layers": ["out"],
            "config": {
                "mode": {"name": mode},
                "lr": lr,
                "seed": seed,
                "tune": ["lr"],
                "lr_source": "given",
                **groups,
                **(config or {}),
            },
        }
        if changes.get("test_accuracy", test) is None:
            result["task"] = Scoring("regression", (LOSS,)).stored()
        data = {"fingerprint": "f", "split": "random", "source": "s"}
        changes["data"] = data | changes.get("data", {})
        folder = tmp_path / under / "runs" / f"run{next(count)}"
        folder.mkdir(parents=True)
        (folder / "result.json").write_text(json.dumps(result | changes))
        records = (
            {"step": e, "epoch": e, "test/accuracy": test - 2 + e, "angle/gradient/a": 60 - e}
            for e in (1, 2)
        )
        (folder / "metrics.jsonl").write_text(
            "".join(json.dumps(r) + "\n" for r in records) + '{"cut'
        )
        return folder

    return run


@pytest.fixture
def report(tmp_path, monkeypatch):
    def rows(*arguments, figures=False):
        if not figures:
            monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
        folders = sorted(str(path) for path in tmp_path.iterdir() if path.is_dir())
        assert main([*folders, "--out", str(tmp_path), *arguments]) == 0
        return list(csv.DictReader((tmp_path / "comparison.csv").open(encoding="utf-8")))

    return rows


@pytest.fixture
def paper(report, tmp_path):
    def lines(*arguments):
        report(*arguments)
        return (tmp_path / "paper.md").read_text(encoding="utf-8").splitlines()

    return lines
