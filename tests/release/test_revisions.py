"""No result moves unless a revision or a setting does, so a skipped run is never a stale one."""

import json
import pydoc

import pytest
import torch
from release.pins import COMMANDS, PINNED, has_moved, outcome_of
from release.released_b74b44a import write_data

from fa_runner.store.revisions import REVISIONS

PINS = json.loads(PINNED.read_bytes())


@pytest.fixture
def outcome(fa_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    write_data(tmp_path)
    return lambda command: outcome_of(command, "out")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_result_moves_only_with_its_identity(outcome, command):
    now, pinned = outcome(command), PINS.get(command, {})
    assert now["identity"] == pinned.get("identity"), "Run `python -m release.pins` in tests/."
    if now["library"] != pinned["library"]:
        pytest.skip(f"it was pinned under {pinned['library']}")
    assert not has_moved(now, pinned), f"{now} was {pinned}. Raise its revision in revisions.py."


def test_the_pins_show_a_small_change_to_a_rule(outcome, monkeypatch):
    (command,) = (command for command in COMMANDS if command.endswith("] mode=DFA"))
    monkeypatch.setattr("fa_runner.rules.DFA.source", lambda self, e, batch: torch.mul(e, 1.05))
    assert has_moved(outcome(command), PINS[command])


def test_each_revision_names_a_part():
    ours = REVISIONS.keys() - {"loop", "own.mode", "own.model"}
    assert all(pydoc.locate(f"fa_runner.{name}") for name in ours)
