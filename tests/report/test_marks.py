"""Rows at chance, with a risen loss or with unmoved weights, in every table."""

import json
import re
import shutil
import subprocess

import pytest

from fa_runner.report.charts import charts
from fa_runner.report.comparison import compare
from fa_runner.store.format import LOSS, R2, Metric, Scoring
from fa_runner.store.runs import find_runs

CHANCE = {"levels": {"accuracy": 15.0}, "train_loss": 2.3, "train_rows": 50_000}
TABLES = ("comparison.md", "comparison.csv", "comparison.tex", "report.html")


@pytest.fixture
def run(add):
    def with_losses(*arguments, losses=(), chance=CHANCE, **changes):
        folder = add(*arguments, chance=chance, **changes)
        records = ({"step": e, "epoch": e, "train/loss": loss} for e, loss in enumerate(losses, 1))
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))

    return with_losses


@pytest.fixture
def text(tmp_path):
    return lambda name: (tmp_path / name).read_text(encoding="utf-8")


@pytest.fixture
def mixed(run):
    for seed in range(3):
        run("BP", seed, test=90 + seed)
        run("FA", seed, test=80 + seed)
        run("DFA", seed, test=10 + seed)
        run("PC", seed, test=95 + seed, losses=[1.0, 0.3, 0.9 if seed else 0.2])
        run("SoftHebb", seed, test=70 + seed, freezes_after=1, moved={"a": 0.003, "b": 0.5})


def test_every_table_has_the_marks(mixed, report, text, capsys):
    rows = report()
    remarks = ["", "", "at chance", "loss rose (2 of 3)", "weights unmoved"]
    assert [row["remarks"] for row in rows] == remarks
    assert [row["vs_bp"] for row in rows] == ["", "-10.0", "", "", "-20.0"]
    for table in (*map(text, TABLES), capsys.readouterr().out):
        for mode, remark in zip(["DFA", "PC", "SoftHebb"], remarks[2:], strict=True):
            assert re.search(rf"{mode}\b[^:\n]*{re.escape(remark)}", table)
    assert text("paper.md").splitlines()[2:7] == [
        "| Backprop | **91.00 ± 1.00** |",
        "| FA | 81.00 ± 1.00 |",
        "| DFA | 11.00 ± 1.00‡ |",
        "| Predictive coding | 96.00 ± 1.00§ |",
        "| SoftHebb | 71.00 ± 1.00¶ |",
    ]
    for name in ("paper.md", "report.html"):
        assert "11.00 ± 1.00‡" in text(name)
        assert "‡ Ended at chance;" in text(name)
        assert "§ The training loss rose, on one seed or more;" in text(name)
    assert r"11.00 $\pm$ 1.00\rlap{$^\ddagger$}" in text("paper.tex")
    assert "the training loss went from 0.3 up to 0.9" in text("paper.md")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_symbols_compile(mixed, run, report, tmp_path):
    run("EP", test=10, losses=[1, 2])
    report()
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("value", ["test_accuracy", "val_loss", "gradient_angle", "flops"])
def test_a_marked_row_is_not_bold_by_any_value(run, report, text, value):
    for mode, test, flops in (("FA", 90, 3e6), ("DFA", 80, 2e6), ("DRTP", 10, 1e6)):
        cost = {"flops": flops, "activation_bytes": 1, "rule_bytes": 0, "waits_for": "output"}
        run(mode, test=test, cost=cost)
    report("--value", value)
    *healthy, marked = text("paper.md").splitlines()[2:5]
    assert "**" in "".join(healthy)
    assert re.fullmatch(r"\| DRTP \| [\d.]+‡ \|", marked)


@pytest.mark.parametrize(("baseline", "other"), [("BP", "DFA"), ("DFA", "BP")])
@pytest.mark.parametrize("fault", [{"test": 11}, {"test": 50, "losses": [1, 2]}])
def test_nothing_beats_a_marked_baseline(run, report, text, baseline, other, fault):
    run(baseline, 0, **fault)
    run(baseline, 1)
    for seed in (0, 1):
        run(other, seed, test=93)
    name = f"vs_{baseline.lower()}"
    rows = report("--baseline", baseline, "--value", f"test_accuracy,{name}")
    assert [row[name] for row in rows] == ["", ""]
    assert "**" not in text("paper.md")
    assert f"{baseline} did not train well, so no row is compared with it." in text("paper.md")
    report("--baseline", baseline, "--value", name)
    assert "No rows can be compared" in text("paper.md")


@pytest.mark.parametrize(
    ("losses", "changes", "rose"),
    [
        ([2.0], {}, False),
        ([2.0, 1.0, 0.5], {}, False),
        ([0.3, 0.001, 0.05], {}, False),  # a spike near zero
        ([2.0, 1.9, 2.05], {}, False),
        ([2.0, 3.0, 0.5], {}, False),  # it has recovered
        ([1.0, 0.4, 0.6], {}, True),
        ([1.0, 0.4, 0.6], {"chance": CHANCE | {"train_rows": 100}}, False),
        ([0.3, 0.01, 2.3], {"chance": CHANCE | {"train_rows": 100}}, True),
        ([2.3, 9.0, 4.0, 3.0], {"freezes_after": 2}, False),
        ([2.3, 1.0, 2.0], {"freezes_after": 1}, True),
        ([1.0, 0.4, 0.6], {"chance": None}, False),
        ([1.0, 0.4, 2.3], {"chance": None}, True),
        ([-1.0, -3.0, -2.9], {"chance": None}, False),
    ],
)
def test_what_counts_as_a_rise(run, report, losses, changes, rose):
    run(losses=losses, **changes)
    assert report()[0]["remarks"] == ("loss rose" if rose else "")


@pytest.mark.parametrize(
    ("moved", "freezes_after", "unmoved"),
    [
        ({"a": 0.003, "b": 0.2}, 1, True),
        ({"a": 0.05, "b": 0.2}, 1, False),
        ({"a": 0.0, "b": 1e-4}, None, False),  # as in fine-tuning
        ({"a": 0.0, "b": 0.0}, None, True),
        ({}, 1, False),
    ],
)
def test_what_counts_as_unmoved(run, report, moved, freezes_after, unmoved):
    run(moved=moved, freezes_after=freezes_after)
    assert report()[0]["remarks"] == ("weights unmoved" if unmoved else "")


def test_a_run_without_a_record_of_chance_is_judged_by_what_is_known(run, report):
    regression = {"task": Scoring("regression", (LOSS, R2)).stored(), "chance": None}
    run("BP")
    run("FA", test=12, chance=None)
    run("DFA", test=12, chance=None, data={"fingerprint": "other"})
    run("KP", test_r2=-0.01, data={"fingerprint": "amounts"}, **regression)
    run("WM", test_r2=0.3, data={"fingerprint": "amounts"}, **regression)
    assert {row["mode"] for row in report() if row["remarks"]} == {"FA", "KP"}


def test_a_users_score_can_show_learning_that_the_accuracy_hides(run, report):
    metrics = (Metric("auc", True), Metric("accuracy", True))
    chance = CHANCE | {"levels": {"accuracy": 95.0, "auc": 0.6}}
    for mode, auc in (("BP", 0.9), ("FA", 0.55)):
        run(mode, task=Scoring("classification", metrics).stored(), chance=chance, test_auc=auc)
    assert [row["remarks"] for row in report()] == ["", "at chance"]


def test_a_figure_has_the_symbols(mixed, tmp_path):
    curves, *_ = charts(compare(find_runs([tmp_path]), ["lr"]))
    labels = [line.label for line in curves.panels[0].lines]
    assert [label[-1] for label in labels] == ["§"]  # the one row with a curve
    assert "§ The training loss rose" in curves.caption


def test_a_loss_that_explodes_in_the_first_epoch_has_risen(fa_run):
    outcome = fa_run("-m", "lr=1e-2,1", "tune=[]", "model.hidden=[64,64]", "model.activation=relu")
    assert ["loss rose" in row["remarks"] for row in outcome.table] == [False, True]
    assert all(2.2 < result["initial_loss"] < 2.4 for result in outcome.results)
