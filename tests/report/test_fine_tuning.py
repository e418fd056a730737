"""Tables of runs with and without LoRA or a prompt, whose numbers are made up."""

import pytest

LORA = ["model.lora", "model.lora_targets"]


@pytest.fixture
def tuned(add):
    def run(mode, test, lora=None, prompt=None, **config):
        rule = {"name": mode}
        idle = [*LORA] if mode in ("shallow", "untrained") else []
        if mode == "untrained":
            rule["_target_"] = "fa_runner.rules.shallow.Untrained"
            idle += ["epochs", "lr"]
        model = {"name": "hf", "_target_": "fa_runner.models.hf", "arch": "m", "lora": lora}
        dataset = {"name": "csv", "_target_": "fa_runner.data.csv", "prompt": prompt}
        groups = {"mode": rule, "model": model, "dataset": dataset}
        add(mode, test=test, config={"epochs": 1, **config, **groups}, no_effect=idle)

    return run


def cells(folder):
    lines = (folder / "paper.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows if "-" not in row[0][:2]}


def test_runs_without_lora_have_their_own_column(tuned, report, tmp_path):
    for mode, whole, adapted in (("BP", 91, 88), ("DFA", 70, 72)):
        tuned(mode, whole)
        tuned(mode, adapted, lora=8)
    tuned("shallow", 80)
    rows = report(figures=True)
    assert cells(tmp_path) == {
        "Rule": ["LoRA rank 8", "No LoRA"],
        "Backprop": ["**88.00**", "**91.00**"],
        "DFA": ["72.00", "70.00"],
        "Shallow": ["80.00", "80.00"],
    }
    assert [float(row["vs_bp"]) for row in rows if row["mode"] != "BP"] == [-16, -21, -11]
    report("--only", "model.lora=null")
    assert cells(tmp_path)["DFA"] == ["70.00"]


def test_runs_without_a_prompt_have_their_own_column(tuned, report, tmp_path):
    for mode, plain, prompted in (("BP", 91, 88), ("MeZO", 50, 85)):
        tuned(mode, plain, output_lr=1e-3)
        tuned(mode, prompted, prompt="p", output_lr=None)
    report()
    assert cells(tmp_path)["Rule"] == ["Prompt p", "No prompt"]
    assert cells(tmp_path)["MeZO"] == ["85.00", "50.00"]


@pytest.mark.parametrize("control", ["shallow", "untrained"])
def test_no_rule_is_bold_below_a_control(tuned, report, tmp_path, control):
    tuned("DFA", 72, lora=8)
    tuned("local", 71, lora=8)
    tuned(control, 80)
    report()
    assert cells(tmp_path)["DFA"] == ["72.00"]
    assert cells(tmp_path)[control.capitalize()] == ["**80.00**"]


def test_beating_the_untrained_row_alone_is_not_bold(tuned, report, tmp_path):
    tuned("BP", 90)
    tuned("DFA", 70)
    tuned("MeZO", 85, epochs=3)
    tuned("untrained", 60)
    report()
    assert [rule for rule, (cell,) in cells(tmp_path).items() if "**" in cell] == ["Backprop"]
