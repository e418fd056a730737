"""Offline runs are read back from W&B's own files, and online ones go to a mock on loopback."""

import json
import struct
from pathlib import Path

import pytest
import wandb
from commands import USER_CONF, read_metrics
from jobs.wandb_server import Server
from wandb.proto.wandb_internal_pb2 import Record

from fa_runner.jobs.tracking import Tracker, choose_mode, own_settings
from fa_runner.training.step import Step

BLOCK = 32768
SMALL = ("wandb.mode=auto", "model.hidden=[8]")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    """W&B reads its settings once in a process."""
    monkeypatch.setattr(Tracker, "_unreachable", False)
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def server(fa_run, monkeypatch, tmp_path):
    """With a login such as `wandb login --host` leaves."""
    mock = Server()
    monkeypatch.setenv("WANDB_BASE_URL", mock.url)
    (tmp_path / "netrc").write_text(f"machine {mock.url[7:]} login user password {'k' * 40}\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("DISABLE_STATS", "DISABLE_META"):
        monkeypatch.setenv(f"WANDB__{name}", "true")
    yield mock
    wandb.teardown()
    mock.shutdown()
    mock.server_close()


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
            "id": run.run_id,
            "project": run.project,
            "tags": list(run.tags),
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


def test_an_online_run_reaches_the_users_own_host(fa_run, server):
    outcome = fa_run(*SMALL, "epochs=2")
    result = outcome.result
    run = server.runs[result["wandb_id"]]
    assert (run["project"], run["displayName"]) == ("fa-runner", result["folder"].name)
    assert (run["exit"], run["summary"]["val_accuracy"]) == (0, result["val_accuracy"])
    assert [row["val/loss"] for row in run["history"] if "val/loss" in row] == [
        record["val/loss"] for record in read_metrics(result) if "val/loss" in record
    ]
    assert not offline_runs(outcome.folder)


def test_the_host_and_the_mode_may_stand_in_wandbs_own_files(fa_run, tmp_path, monkeypatch):
    def mode():
        wandb.teardown()
        return choose_mode("auto", own_settings())

    (tmp_path / "netrc").write_text("machine wandb.example.test password a\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert mode() == "offline"
    for folder in ("wandb-home", "wandb"):
        (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / "wandb-home/settings").write_text(
        "[default]\nbase_url = https://wandb.example.test"
    )
    assert mode() == "online"
    (tmp_path / "wandb/settings").write_text("[default]\nmode = offline")  # by `wandb offline`
    assert mode() == "offline"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert mode() == "disabled"


def test_wandbs_own_variables_count_unless_the_command_says_otherwise(
    fa_run, monkeypatch, tmp_path
):
    (tmp_path / "logs").mkdir()
    for name, value in {"PROJECT": "mine", "TAGS": "a,b", "DIR": str(tmp_path / "logs")}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert not (fa_run(*SMALL, "wandb.tags=[c]").folder / "wandb").exists()
    fa_run(*SMALL, "seed=1", "wandb.project=typed")
    found = sorted(
        (run["project"], run["tags"]) for run in offline_runs(tmp_path / "logs").values()
    )
    assert found == [("mine", ["a", "b", "c"]), ("typed", ["a", "b"])]


@pytest.mark.parametrize(("failing", "timeout"), [("/graphql", "INIT"), ("/file_stream", "FINISH")])
def test_a_server_that_is_down_holds_up_one_job_at_most(
    fa_run, server, monkeypatch, failing, timeout
):
    monkeypatch.setenv(f"WANDB_{timeout}_TIMEOUT", "1")
    server.down = lambda path: path.endswith(failing)
    outcome = fa_run("-m", "seed=0,1", *SMALL)
    assert (outcome.status, outcome.err.count("so it logs offline")) == (0, 1)
    assert len(offline_runs(outcome.folder)) + len(server.runs) == 3
    assert len(server.runs) == (timeout == "FINISH")


def test_a_resumed_offline_run_is_one_folder_with_the_whole_history(fa_run, monkeypatch):
    command = (*SMALL, "epochs=3", "batch_size=700", "checkpoint_seconds=0")
    step, steps = Step.__call__, iter(range(9))

    def interrupted(*args):
        if next(steps) == 4:
            raise KeyboardInterrupt
        return step(*args)

    monkeypatch.setattr(Step, "__call__", interrupted)
    outcome = fa_run(*command, into=fa_run(*command).folder)
    assert "resuming after epoch 2" in outcome.out
    assert len(list(outcome.folder.glob("wandb/offline-run-*"))) == 1
    (run,) = offline_runs(outcome.folder).values()
    assert (run["id"], run["exit"]) == (outcome.result["wandb_id"], 0)
    assert [row["_step"] for row in run["history"]] == [0, 2, 4, 6]


def test_an_agent_gets_its_run_and_its_score_even_of_a_finished_job(fa_run, server, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    folder = None
    for name in ("first", "again"):
        monkeypatch.setenv("WANDB_RUN_ID", name)
        outcome = fa_run(*SMALL, "mode.error_bits=None", "dataset.flip=False", into=folder)
        folder, run = outcome.folder, server.runs[name]
        assert run["sweep"] == "sweep"
        assert run["summary"]["val_accuracy"] == outcome.result["val_accuracy"]
        wandb.teardown()
    assert ("skipped" in outcome.out, list(server.runs)) == (True, ["first", "again"])
    assert "args_no_hyphens" in fa_run.error("--lr=0.1")
    assert "one run" in fa_run.error("-m", "seed=0,1", *SMALL)
