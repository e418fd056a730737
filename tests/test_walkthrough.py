"""docs/walkthrough.md, followed to the letter in an empty folder."""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ONE_THREAD, read_results

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "walkthrough.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"^`(\S+)`[^\n`]*:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
COMMANDS = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)


def test_its_rule_is_the_one_in_the_examples():
    for name in ("conf/clipped_dfa.py", "conf/mode/clippedDFA.yaml"):
        assert FILES[name] == (ROOT / "examples" / name).read_text(encoding="utf-8")


@pytest.mark.zoo
def test_it_leads_to_the_papers_table(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**ONE_THREAD, "PATH": programs, "WANDB_MODE": "disabled"}
    for command in COMMANDS:
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    paper = (tmp_path / "clipped" / "paper.tex").read_text(encoding="utf-8")
    results = read_results(tmp_path / "clipped")
    rows = {"BP": "Backprop", "DFA": "DFA", "clippedDFA": "clippedDFA", "shallow": "Shallow"}
    for mode, row in rows.items():
        own = [result for result in results if result["mode"] == mode]
        trials = [result for result in own if result["seed"] == 0]
        (rate,) = {result["lr"] for result in own if result["seed"] != 0}
        (winner,) = (trial for trial in trials if trial["lr"] == rate)
        assert len(trials) == 8
        assert winner["val_accuracy"] == max(trial["val_accuracy"] or 0 for trial in trials)
        mean = statistics.mean(result["test_accuracy"] for result in own if result["lr"] == rate)
        assert re.search(rf"^\s*{row} &.*{mean:.2f}", paper, re.MULTILINE), paper
    assert "clippedDFA" in (tmp_path / "differences" / "paper.tex").read_text(encoding="utf-8")
