"""Offline runs are read back from W&B's own files. No test contacts W&B."""

import json
import struct
from pathlib import Path

import pytest
import wandb
from commands import USER_CONF, read_metrics
from wandb.proto.wandb_internal_pb2 import Record

from fa_runner.jobs.tracking import Tracker, choose_mode

BLOCK = 32768


def records(path):
    """A 7-byte header, then LevelDB's log format."""
    content, position, pending = Path(path).read_bytes(), 7, b""
    while position + 7 <= len(content):
        if BLOCK - position % BLOCK < 7:
            position += BLOCK - position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    runs = {}
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        found = list(records(path))
        run = next(record.run for record in found if record.HasField("run"))
        runs[run.display_name] = {
            "group": run.run_group,
            "config": values(run.config.update),
            "history": [values(r.history.item) for r in found if r.HasField("history")],
            "summary": values(item for r in found for item in r.summary.update),
            "exit": next(record.exit.exit_code for record in found if record.HasField("exit")),
        }
    return runs


def test_each_job_is_one_run_with_its_values_and_its_true_status(fa_run):
    sweep = (
        "-m",
        "--config-dir",
        USER_CONF,
        "model=troubled",
        "model.trouble=none,crash",
        "seed=0,1",
    )
    outcome = fa_run(
        *sweep, "wandb.mode=auto", "epochs=2", "alignment.every=10", f"wandb.tags=[{'t' * 70}]"
    )
    runs = offline_runs(outcome.folder)
    assert (len(runs), len({run["group"] for run in runs.values()})) == (5, 3)
    for result in outcome.results:
        run = runs[result["folder"].name]
        assert run["config"]["model"] == result["config"]["model"]
        assert (run["exit"], run["summary"]["status"]) == (
            int(result["status"] == "failed"),
            result["status"],
        )
        assert run["summary"]["test_accuracy"] == result["test_accuracy"]
        by_step = {row["_step"]: row for row in run["history"]}
        for record in read_metrics(result):
            logged = {
                key: value for key, value in record.items() if value is not None and key != "step"
            }
            assert logged.items() <= by_step[record["step"]].items()
        assert "angle/gradient/layers.1" in by_step[0]
    (table,) = outcome.folder.glob("wandb/offline-run-*/files/media/table/*.json")
    assert len(json.loads(table.read_text())["data"]) == 2


def test_auto_goes_online_only_with_credentials(monkeypatch, tmp_path):
    assert choose_mode("auto") == "offline"
    (tmp_path / "netrc").write_text(
        "machine other.test password a\nmachine localhost:9 password b\n"
    )
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert choose_mode("auto") == "offline"
    monkeypatch.setenv("WANDB_BASE_URL", "http://localhost:9")
    assert choose_mode("auto") == "online"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert choose_mode("auto") == "offline"


@pytest.mark.parametrize("broken", [["online"], ["online", "offline"]])
def test_an_outage_costs_no_result(fa_run, monkeypatch, broken):
    real_init, tried = wandb.init, []

    def init(mode, **options):
        tried.append(mode)
        if mode in broken:
            raise wandb.errors.CommError("timed out")
        return real_init(mode=mode, **options)

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr("fa_runner.jobs.tracking.has_credentials", lambda: True)
    monkeypatch.setattr(Tracker, "_unreachable", False)
    outcome = fa_run("-m", "seed=0,1", "wandb.mode=auto", "model.hidden=[8]")
    assert (outcome.status, tried) == (0, ["online", "offline", "offline", "offline"])
    assert "cannot be reached" in outcome.err
    assert len(offline_runs(outcome.folder)) == (0 if "offline" in broken else 3)
