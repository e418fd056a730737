"""fa-report, on run folders whose numbers are made up here."""

import itertools
from html.parser import HTMLParser

import pytest
from scipy import stats

from fa_runner.cli.report import main
from fa_runner.report.charts import charts
from fa_runner.report.comparison import compare
from fa_runner.store.runs import find_runs


def test_statistics_against_scipy(add, report):
    backprop, dfa = [97.0, 98.0, 96.5], [95.0, 97.5, 94.0, 91.0]
    for mode, scores in (("DFA", dfa), ("BP", backprop)):
        for seed, score in enumerate(scores):
            add(mode, seed, score, under=mode)
    first, second = report()
    assert (first["mode"], first["vs_bp"], second["n"], second["gradient_angle"]) == (
        "BP",
        "",
        "4",
        "50.0",
    )
    assert float(second["test_accuracy_std"]) == pytest.approx(stats.tstd(dfa))
    low, high = stats.ttest_rel(dfa[:3], backprop).confidence_interval()
    assert [float(second[k]) for k in ("vs_bp", "vs_bp_ci95")] == pytest.approx(
        [(low + high) / 2, (high - low) / 2]
    )


def test_tuning_looks_at_validation_alone_and_warns_at_the_edge(add, report, capsys):
    for mode, vals in (("BP", (80, 90, 85)), ("FA", (70, 80, 90))):
        for lr, val in zip((0.01, 0.1, 1), vals, strict=True):
            add(mode, lr=lr, val=val, test=100 - val)
    assert [(row["lr"], row["test_accuracy"]) for row in report()] == [
        ("0.1", "10.0"),
        ("1", "10.0"),
    ]
    warnings = [line for line in capsys.readouterr().out.splitlines() if "Widen" in line]
    assert warnings == ["FA: the best lr, 1, is the highest that was tried. Widen the grid."]


def test_regression_is_tuned_to_the_lowest_loss(add, report):
    for lr, loss in ((1, 0.5), (2, 0.2), (3, 0.3)):
        add(lr=lr, test_accuracy=None, val_accuracy=None, val_loss=loss)
    assert [row["lr"] for row in report()] == ["2"]


def test_without_validation_nothing_is_chosen(add, report):
    add(lr=0.1, val=None)
    add(lr=0.2, val=None)
    assert [row["lr"] for row in report()] == ["0.1", "0.2"]


def test_a_rate_that_diverged_on_one_seed_does_not_win(add, report, capsys):
    for seed in (0, 1):
        add(seed=seed, lr=0.1, val=80)
    add(seed=0, lr=1, val=99)
    add(seed=1, lr=1, status="diverged", error="not finite")
    assert [row["lr"] for row in report()] == ["0.1"]
    assert "diverged: not finite" in capsys.readouterr().out


@pytest.mark.parametrize(("tune", "expected"), [("none", 4), ("lr", 2), ("lr,epochs", 1)])
def test_swept_keys_become_columns_or_are_tuned(add, report, tune, expected):
    for lr, epochs in itertools.product((0.1, 0.2), (3, 5)):
        add(lr=lr, val=50 + lr + epochs, config={"epochs": epochs})
    rows = report("--tune", tune)
    assert (len(rows), rows[-1]["epochs"], rows[-1]["lr"]) == (expected, "5", "0.2")


def test_a_setting_that_differs_between_rules_is_shown(add, report, capsys):
    add("BP", config={"epochs": 100})
    add("FA", config={"epochs": 3})
    assert [row["epochs"] for row in report()] == ["100", "3"]
    assert "FA also differs from BP in epochs" in capsys.readouterr().out


def test_a_setting_with_fewer_seeds_does_not_win_by_a_lucky_one(add, report, capsys):
    add(seed=0, lr=0.1, val=90)
    add(seed=1, lr=0.1, val=70)
    add(seed=0, lr=0.2, val=85)
    assert [row["lr"] for row in report()] == ["0.1"]
    assert "not run on the same seeds" in capsys.readouterr().out


def test_only_seeds_are_averaged_and_a_repeat_counts_once(add, report):
    add(test=10, ended="2026-01-01")
    add(test=20, ended="2026-01-02", under="b", config={"device": "cpu"})
    add(status="failed", ended="2026-01-03", under="c")
    add("FA", data={"fingerprint": "other", "source": "s"})
    add(seed=1, test=50, data={"fingerprint": "third", "source": "s"})
    summary = [(row["n"], row["test_accuracy"], row["vs_bp"]) for row in report()]
    assert summary == [("1", "20.0", ""), ("1", "50.0", ""), ("1", "90.0", "")]


def test_the_charts_show_means_and_deviations(add, tmp_path):
    for seed, lr in itertools.product((0, 1, 2), (0.1, 0.2)):
        add(seed=seed, lr=lr, test=80 + seed, val=100 * lr)
    drawn = {
        chart.name: chart.panels[0].lines[0].points
        for chart in charts(compare(find_runs([tmp_path]), ["lr"]))
    }
    assert {
        name: [(x, s.mean, s.deviation) for x, s in points] for name, points in drawn.items()
    } == {
        "curves": [(1, 80, 1), (2, 81, 1)],
        "angles": [(1, 59, 0), (2, 58, 0)],
        "angle-by-depth": [(1, 40, 0), (2, 60, 0)],
        "score-by-lr": [(0.1, 10, 0), (0.2, 20, 0)],
    }


def test_a_users_text_stays_text(add, report, tmp_path, capsys):
    name = r"=1|<script>[bold]$\bad{x_1$ 5% & #"
    add(name)
    add("FA", status="failed", error="<img src=x>\n\x1b[2J")
    assert report(figures=True)[1]["mode"] == f"'{name}"
    printed = capsys.readouterr().out
    assert name in printed
    assert "\x1b" not in printed
    read = lambda suffix: (tmp_path / f"comparison.{suffix}").read_text(encoding="utf-8")  # noqa: E731
    assert r"=1\|\<script\>\[bold\]\$\\bad{x_1\$ 5% \& \#" in read("md")
    assert r"\$\textbackslash{}bad\{x\_1\$ 5\% \& \#" in read("tex")

    class Page(HTMLParser):
        text, sources = "", ()

        def handle_starttag(self, tag, attributes):
            assert tag != "script"
            self.sources += tuple(value for key, value in attributes if key in ("src", "href"))

        def handle_data(self, data):
            self.text += data

    page = Page()
    page.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert name in page.text
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 3


def test_a_damaged_result_is_left_out_and_a_newer_one_refused(add, report, tmp_path, capsys):
    add()
    (add("FA") / "result.json").write_text('{"form')
    assert len(report()) == 1
    assert "is left out" in capsys.readouterr().out
    add("FA", format=4)
    assert main([str(tmp_path)]) == 2
    assert "Upgrade" in capsys.readouterr().err
    assert main([str(tmp_path / "figures")]) == 2
    assert "No runs" in capsys.readouterr().err


def test_what_differs_along_with_a_choice_is_shown_unless_the_choice_brings_it(add, report, capsys):
    def config(mode, optimizer, epochs, activation, **options):
        return {
            "mode": {"name": mode, "feedback_bits": None, "layers": None, **options},
            "optimizer": optimizer,
            "model": {"name": "m", "activation": activation},
            "epochs": epochs,
        }

    adam, sgd = {"name": "adam", "eps": 1e-8}, {"name": "sgd", "momentum": 0.9}
    add("BP", config=config("BP", adam, 1, "tanh"))
    add("KP", config=config("KP", sgd, 10, "relu"))
    add("DRTP", config=config("DRTP", adam, 1, "tanh", feedback_bits=1, center_targets=True))
    add("FA", config=config("FA", adam, 1, "tanh", layers={"fc2": "BP"}))
    columns = list(report()[0])
    shown = {"dataset", "model", "optimizer", "mode", "epochs", "model.activation", "lr"}
    assert set(columns[: columns.index("n")]) == shown | {"mode.feedback_bits", "mode.layers.fc2"}
    assert "differs from BP in optimizer, model.activation, epochs" in capsys.readouterr().out


def test_another_optimizers_rate_is_no_edge_of_the_grid(add, report, capsys):
    add(lr=0.001, val=95, config={"optimizer": {"name": "adam"}})
    add(lr=0.1, config={"optimizer": {"name": "sgd"}})
    assert [row["optimizer"] for row in report("--tune", "lr,optimizer")] == ["adam"]
    assert "Widen" not in capsys.readouterr().out


def test_seeds_are_averaged_however_often_their_angles_were_measured(add, report):
    for seed in (0, 1):
        add(seed=seed, config={"alignment": {"every": 100 * seed}})
    assert [row["n"] for row in report()] == ["2"]


def test_linked_sweeps_are_found_once(add, tmp_path):
    add(under="elsewhere")
    add(under="paper", seed=1)
    (tmp_path / "paper" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "paper" / "loop").symlink_to(tmp_path / "paper")
    assert sorted(run.seed for run in find_runs([tmp_path / "paper"]).runs) == [0, 1]


def test_any_metric_is_tuned_and_shown_as_its_task_says(add, report, tmp_path, capsys):
    metrics = [
        {"name": "perplexity", "higher_is_better": False, "unit": "", "digits": ".1f"},
        {"name": "f1", "higher_is_better": True, "unit": "%", "digits": ".0f"},
        {"name": "loss", "higher_is_better": False, "unit": "", "digits": ".3g"},
    ]
    for lr, val in ((1, 30), (2, 20), (3, 25)):
        scores = {"val_perplexity": val, "test_perplexity": val + 1.25, "test_f1": 40 + lr}
        add(lr=lr, val=val, task={"name": "mine", "metrics": metrics}, **scores)
    (row,) = report()
    assert (row["lr"], row["test_perplexity"], row["test_f1"]) == ("2", "21.25", "42.0")
    assert list(row)[:10] == [
        *("mode", "dataset", "model", "lr", "n", "diverged", "failed", "interrupted"),
        *("test_accuracy", "test_accuracy_std"),
    ]
    header, _, cells = (tmp_path / "comparison.md").read_text(encoding="utf-8").splitlines()[:3]
    assert "| test perplexity | test f1 (%) | val perplexity |" in header
    assert "| 21.2 | 42 | 20.0 |" in cells
    assert "Test perplexity" in (tmp_path / "paper.md").read_text(encoding="utf-8")


def test_numbers_sort_as_numbers(add, report):
    sizes = [[50], [200], [200, 30], [200, 100], [1000]]
    for hidden in sorted(sizes, key=str):
        add(config={"model": {"name": "m", "hidden": hidden}})
    assert [row["model.hidden"] for row in report()] == [str(s).replace(" ", "") for s in sizes]


def test_the_feedbacks_seed_is_averaged_and_shares_its_baseline(add, report):
    for seed in (0, 1):
        add(seed=seed, test=90 + seed)
        for feedback, test in ((5, 80), (6, 84 + 6 * seed)):
            add("DFA", seed, test, config={"mode": {"name": "DFA", "seed": feedback}})
    _, dfa = report()
    assert (dfa["n"], dfa["test_accuracy"], "mode.seed" in dfa) == ("4", "83.5", False)
    low, high = stats.ttest_rel([82, 85], [90, 91]).confidence_interval()
    assert float(dfa["vs_bp_ci95"]) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize("options", [1, 6])
def test_the_terminal_has_one_table_that_fits_and_the_report_has_the_rest(
    add, report, capsys, monkeypatch, tmp_path, options
):
    monkeypatch.setenv("COLUMNS", "80")
    for mode, seed, value in itertools.product(("BP", "noisyDFA"), (0, 1), (0, 1)):
        config = {f"a_rather_long_option_{index}": value for index in range(options)}
        config["model"] = {"name": "m", "spec": "FC_1000_" * (value + options)}
        figures = {"seconds_per_epoch": 1.25, "peak_memory_mb": 999}
        figures["cost"] = {
            "flops": 7e8,
            "activation_bytes": 1,
            "rule_bytes": 0,
            "waits_for": "output",
        }
        add(mode, seed, 90 + seed, config=config, **figures)
    report()
    table, _, below = capsys.readouterr().out.partition("d, m")
    assert max(map(len, table.splitlines())) <= 80
    assert [table.count(cell) for cell in ("90.50 ± 0.71", "─\n", "…")] == [4, 1, 0]
    assert "waits for" in below.partition("report.html also has the columns")[2]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [page.count(f">{cell}<") for cell in ("1.25", "700", "999")] == [4, 4, 0]


def test_a_rule_that_took_a_built_in_ones_place_goes_by_its_own_name(add, report):
    add("DFA", config={"mode": {"name": "DFA", "_target_": "fa_runner.rules.DFA"}})
    add("DFA", config={"mode": {"name": "DFA", "_target_": "fa_runner.rules.BP"}})
    assert [row["mode"] for row in report()] == ["DFA", "fa_runner.rules.BP"]


@pytest.mark.parametrize(
    "other",
    [
        {"format": 3, "revisions": {"mode": 1, "model": 2, "dataset": 1, "loop": 1}},
        {"code": {"model": "aaa"}},
        {"data": {"fingerprint": "f", "split": "123abc", "source": "s"}},
    ],
)
def test_another_revision_code_or_split_is_never_averaged(add, report, other):
    add()
    add(seed=1)
    add(seed=2, **other)
    assert sorted(row["n"] for row in report()) == ["1", "2"]


def test_a_crash_leaves_the_table_once_edited_code_has_done_the_job(add, report):
    add(code={"model": "aaa"}, status="failed", ended="2026-01-01")
    add(code={"model": "bbb"}, ended="2026-01-02")
    assert [row["n"] for row in report()] == ["1"]
    add(code={"model": "ccc"}, status="failed", ended="2026-01-03")
    assert [(row["model code"], row["failed"]) for row in report()] == [("bbb", "0"), ("ccc", "1")]


def test_no_row_loses_its_score_in_a_narrow_terminal(add, report, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    for seed in (0, 1):
        add(seed=seed, test=90 + seed)
        losses = {"test_accuracy": None, "val_accuracy": None, "test_loss": 0.125 + seed * 1e-4}
        add(seed=seed, config={"dataset": {"name": "amounts"}}, **losses)
    report()
    printed = capsys.readouterr().out
    assert "90.50 ± 0.71" in printed
    assert "0.125 ± 0.000" in printed


def test_the_projection_has_its_deviation(add, report, tmp_path):
    for seed, projection in enumerate((-6, -2, 2)):
        add("FA", seed, angles={"a": {"gradient": 80, "projection": projection}})
    report()
    assert "| -2.00 ± 4.00 |" in (tmp_path / "comparison.md").read_text(encoding="utf-8")
