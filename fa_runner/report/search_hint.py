"""The commands that would search the rates that a table has only borrowed."""

import shlex
from pathlib import Path

from fa_runner.config.overrides import RATE_SEARCH
from fa_runner.config.rates import rate_table
from fa_runner.report.comparison import Comparison
from fa_runner.report.facts import rate_source
from fa_runner.store.runs import Run


def search_commands(comparison: Comparison) -> list[str]:
    """The runs' own commands with `lr=search`. A published protocol is to keep its rates."""
    runs = [run for group in comparison.groups for run in group.runs]
    published = {run.result.get("command") for run in runs if rate_source(run) == "published"}
    commands = [
        _search_command(run)
        for run in runs
        if rate_source(run) == "borrowed"
        and run.result.get("command") not in published
        and _can_be_searched(run)
    ]
    return [command for command in dict.fromkeys(commands) if command.isprintable()]


def _can_be_searched(run: Run) -> bool:
    try:
        words = shlex.split(run.result.get("command") or "")
    except ValueError:  # an edited record
        return False
    is_ours = words[:1] in (["fa-run"], ["torchrun"]) and "repeat_of" not in run.result
    is_validated = run.result["config"].get("epochs") and run.score("val") is not None
    has_diverged = run.status == "diverged" and run.result["config"].get("val_fraction")
    return is_ours and bool(is_validated or has_diverged) and not _follows_paper(words)


def _follows_paper(words: list[str]) -> bool:
    entries = rate_table().entries
    presets = [
        name.strip().lower()
        for key, _, names in (word.partition("=") for word in words)
        if key.lstrip("+") == "experiment"
        for name in names.split(",")
    ]
    return any(entries[name].paper for name in presets if name in entries)


def _search_command(run: Run) -> str:
    command = shlex.join([*shlex.split(run.result["command"]), RATE_SEARCH])
    folder = run.result.get("working_dir")
    if folder and Path(folder).is_dir() and Path(folder) != Path.cwd():
        return f"cd {shlex.quote(folder)} && {command}"
    return command
