"""paper.md and paper.tex."""

import csv
import itertools
import re
import shutil
import subprocess

import pytest

import fa_runner
from fa_runner.cli.report import main
from fa_runner.report.text import for_latex, lacking_in_latex
from fa_runner.store.format import MODES

SCORES = {"BP": (98, 70), "DFA": (97, 72), "shallow": (92, 40)}


@pytest.fixture
def grid(add):
    for (mode, scores), seed, index in itertools.product(SCORES.items(), (0, 1), (0, 1)):
        name = ("mnist", "cifar10")[index]
        config = {"dataset": {"name": name}, "model": {"name": "mlp"}, "epochs": 5 + index}
        data = {"fingerprint": name, "source": "s"}
        add(mode, seed, scores[index] + seed, config=config, data=data, seconds_per_epoch=1.5)


def test_rules_go_down_and_data_sets_across_with_the_best_in_bold(grid, paper):
    assert paper() == [
        "| Rule | CIFAR-10, MLP | MNIST, MLP |",
        "|:--|--:|--:|",
        "| Backprop | 70.50 ± 0.71 | **98.50 ± 0.71** |",
        "| DFA | **72.50 ± 0.71** | 97.50 ± 0.71 |",
        "| Shallow | 40.50 ± 0.71 | 92.50 ± 0.71 |",
        "",
        "Test accuracy (%): mean ± sample deviation over 2 seeds. The best is in bold; a test "
        "needs three seeds. Data: CIFAR-10 (s) and MNIST (s). All rows have o. Epochs: 6 for "
        "CIFAR-10; 5 for MNIST. Scores are those of the best epoch on validation. Learning rate: "
        "0.1. Each rate was set by hand. All else is at the "
        f"defaults of fa-runner {fa_runner.__version__}.",
    ]


def test_the_printed_caption_says_all_that_differs_between_rules(add, report, tmp_path):
    def config(optimizer, dropout, source):
        model = {"name": "m", "dropout": dropout}
        return {"optimizer": {"name": optimizer}, "model": model, "lr_source": source}

    add("BP", config=config("adam", 0.2, "borrowed"))
    add("DFA", config=config("adam", 0.2, "tuned"))  # which no file of ours says of this network
    add("DRTP", lr=0.01, config=config("adam", 0.0, "published"))
    for lr in (0.3, 0.5):
        add("KP", lr=lr, val=lr, config=config("adamw", 0.2, "given"))
    report()
    (caption,) = (
        ln for ln in (tmp_path / "paper.tex").read_text().splitlines() if "caption{" in ln
    )
    for sentence in (
        "Optimizer: AdamW for Kolen--Pollack; Adam for the others.",
        "Dropout: 0 for DRTP; 0.2 for the others.",
        "Learning rate: 0.01 for DRTP; 0.5 for Kolen--Pollack; 0.1 for the others.",
        "For DRTP, each rate was borrowed from the published protocol.",
        "For Kolen--Pollack, the learning rate was chosen on the validation set, from 2 settings.",
        "For Backprop and DFA, each rate was borrowed from another setting, and not tuned",
        "unequal budgets",
    ):
        assert sentence in caption


def test_the_rows_the_columns_and_the_value_can_be_chosen(grid, paper):
    expected = [
        "| Data set | Backprop | DFA | Shallow |",
        "|:--|--:|--:|--:|",
        "| CIFAR-10 | – | 2.00 ± 0.00 | −30.00 ± 0.00 |",
        "| MNIST | – | −1.00 ± 0.00 | −6.00 ± 0.00 |",
    ]
    for axes in ("--rows dataset --columns mode", "--rows dataset", "--columns mode"):
        assert paper(*axes.split(), "--value", "vs_bp")[:4] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rows datset", "Did you mean 'dataset'"),
        ("--rows mode --columns mode", "both"),
        ("--value accuracy", "_accuracy'"),
        ("--value weight_angle", "No run has"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(grid, tmp_path, capsys, arguments, message):
    assert main([str(tmp_path), *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_no_cell_hides_a_second_setting_or_a_lost_seed(add, paper):
    for seed, noise in itertools.product((0, 1), (1e-5, 2)):
        status = "diverged" if (seed, noise) == (1, 2) else "finished"
        add("DFA", seed, 80, config={"mode": {"name": "DFA", "noise": noise}}, status=status)
    add("FA", status="diverged")
    assert paper()[:4] == [
        "| Rule | Noise 1×10⁻⁵ | Noise 2 |",
        "|:--|--:|--:|",
        "| FA | diverged | diverged |",
        "| DFA | 80.00 ± 0.00 | 80.00† |",
    ]


def test_the_lowest_loss_is_the_best_and_keeps_its_decimals(add, paper):
    for mode, seed in itertools.product(("BP", "FA"), (0, 1)):
        loss = {"BP": 0.0100, "FA": 0.2}[mode] + seed * 0.002
        add(mode, seed, test_accuracy=None, val_accuracy=None, test_loss=loss)
    assert paper()[2:4] == ["| Backprop | **0.0110 ± 0.0014** |", "| FA | 0.2010 ± 0.0014 |"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles_alone_and_within_a_paper(grid, add, paper, tmp_path):
    add(r"my_rule $\bad{ 5% & #", config={"mode": {"name": r"my_$\bad{ 5% & #", "noise": -1e-5}})
    add("Δβ-ά 规则 é", config={"mode": {"name": "Δβ-ά 规则 é"}})
    paper()
    (tmp_path / "main.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        r"\input{paper}\input{comparison}\typeout{went on}\end{document}"
    )
    for name in ("paper.tex", "main.tex"):
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", name]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
    assert "went on" in done.stdout
    assert "1.5" not in (tmp_path / "paper.tex").read_text(encoding="utf-8")


def test_rates_that_could_not_be_tuned_keep_their_rows_beside_tuned_ones(add, paper):
    for lr in (1, 2):
        add("BP", lr=lr, val=80 + lr, test=90 + lr)
        add("FA", lr=lr, val=None, test=70 + lr)
    assert paper()[2:5] == [
        "| Backprop | 2 | **92.00** |",
        "| FA | 1 | 71.00 |",
        "| FA | 2 | 72.00 |",
    ]


def test_bold_agrees_with_a_paired_t_test(add, paper, tmp_path):
    from scipy.stats import ttest_rel

    scores = {
        "BP": (90, 95, 99),
        "FA": (89.9, 94.8, 98.9),
        "DFA": (91, 90, 97),
        "DRTP": (80, 86, 89),
    }
    for mode, seed in itertools.product(scores, range(3)):
        add(mode, seed, scores[mode][seed])
    alike = [not ttest_rel(own, scores["BP"]).pvalue < 0.05 for own in scores.values()]
    assert ["**" in line for line in paper()[2:6]] == alike == [True, True, True, False]
    assert "within its deviation and that a paired t-test (two-sided, 5%)" in paper()[7]
    assert re.search(r"\\label\{tab:[\w-]+\}", (tmp_path / "paper.tex").read_text(encoding="utf-8"))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.index("<b>94.67 ± 4.51</b>") < page.index("vs BP")


@pytest.mark.parametrize("seeds", [2, 3])
def test_a_row_is_never_bold_below_a_better_one_that_is_not(add, paper, seeds):
    scores = {"BP": (90, 95, 99), "FA": (89, 94, 98), "DFA": (70, 90, 97)}
    for mode, seed in itertools.product(scores, range(seeds)):
        add(mode, seed, scores[mode][seed])
    assert ["**" in line for line in paper()[2:5]] == [True, False, False]


def test_two_seeds_do_not_put_a_far_worse_row_in_bold(add, paper):
    for mode, seed, score in (("BP", 0, 97), ("BP", 1, 97), ("FA", 0, 86), ("FA", 1, 89)):
        add(mode, seed, score)
    assert ["**" in line for line in paper()[2:4]] == [True, False]


def test_any_mode_can_be_the_baseline(grid, paper, report, tmp_path, capsys):
    assert paper("--baseline", "Shallow", "--value", "vs_shallow")[2:5] == [
        "| Backprop | 30.00 ± 0.00 | 6.00 ± 0.00 |",
        "| DFA | 32.00 ± 0.00 | 5.00 ± 0.00 |",
        "| Shallow | – | – |",
    ]
    assert report("--baseline", "dfa")[0]["vs_dfa"] == "-2.0"
    assert main([str(tmp_path), "--baseline", "DAF"]) == 2
    assert "Did you mean 'DFA'" in capsys.readouterr().err


def test_no_difference_is_bold_since_the_baseline_may_be_the_best(grid, paper):
    lines = paper("--value", "test_accuracy,vs_bp")
    assert lines[3] == "| DFA | **72.50 ± 0.71** | 2.00 ± 0.00 | 97.50 ± 0.71 | −1.00 ± 0.00 |"


def test_a_steps_memory_is_shown_only_for_the_runs_that_have_counted_it(add, paper, tmp_path):
    older = {"flops": 5e8, "activation_bytes": 2e6, "rule_bytes": 0, "waits_for": "output"}
    add("BP", 0, cost=older)
    add("BP", 1, cost=older | {"step_bytes": 321e6})
    add("DFA", 0, cost=older)
    paper("--value", "step_bytes")
    table = (tmp_path / "paper.tex").read_text(encoding="utf-8")
    assert table.count("321") == 1
    assert "have no count of a step" in table
    with (tmp_path / "comparison.csv").open(encoding="utf-8") as rows:
        assert [row["step_bytes"] for row in csv.DictReader(rows)] == ["321000000.0", ""]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_score_and_all_costs_fit_a_page(add, paper, tmp_path):
    cost = {"flops": 5e8, "activation_bytes": 2e6, "rule_bytes": 3e6, "waits_for": "output"}
    for mode, seed in itertools.product(("BP", "PC"), (0, 1)):
        add(mode, seed, cost=cost)
    paper("--value", "test_accuracy,flops,activation_bytes,rule_bytes")
    (tmp_path / "main.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\setlength\textwidth{5.5in}"
        r"\begin{document}\input{paper}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "main.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Overfull" in done.stdout) == (0, False), done.stdout


def test_a_cost_lacks_no_seed(add, paper):
    cost = {"flops": 1e6, "activation_bytes": 1, "rule_bytes": 0, "waits_for": "output"}
    for mode, seed in (("BP", 0), ("BP", 1), ("DFA", 0)):
        add(mode, seed, test=80 + seed, cost=cost)
    assert paper("--value", "test_accuracy,flops")[3] == "| DFA | 80.00† | **1** |"


def test_rules_with_code_of_their_own_need_no_word_on_it(add, paper):
    for mode in ("mine", "yours"):
        add(mode, code={"mode": mode * 2})
    assert "code" not in paper()[5]


def test_the_csv_names_the_runs_of_each_rows_winner(add, report):
    runs = {(lr, seed): add("BP", seed, lr=lr, val=80 + lr) for lr in (1, 2) for seed in (0, 1)}
    assert report()[0]["runs"].split() == [runs[2, 0].name, runs[2, 1].name]


def test_a_cost_can_fill_the_cells(add, paper, report):
    for mode, flops in (("BP", 2_500_000), ("DFA", 1_234_567_000)):
        cost = {"flops": flops, "activation_bytes": 1, "rule_bytes": 0, "waits_for": "output"}
        add(mode, cost=cost)
    add("FA")  # from before costs were counted
    lines = paper("--value", "flops")
    assert lines[2:5] == ["| Backprop | **2.5** |", "| FA | – |", "| DFA | 1,234.6 |"]
    assert lines[6].startswith("Arithmetic (MFLOP per sample)")
    assert [row["flops"] for row in report()] == ["2500000", "", "1234567000"]


def test_no_bold_row_stands_below_a_plain_one_that_has_too_few_seeds_for_the_test(add, paper):
    for mode, scores in {"BP": (90, 95, 99), "FA": (94,), "DFA": (91, 90, 97)}.items():
        for seed, score in enumerate(scores):
            add(mode, seed, score)
    assert ["**" in line for line in paper()[2:5]] == [True, False, False]


def test_a_caption_does_not_list_all_the_rules_that_share_an_option(add, paper):
    add("BP")
    for mode in ("FA", "DFA", "DRTP", "F3", "noisyDFA"):
        add(mode, config={"mode": {"name": mode, "noise_std": 0.5 if "noisy" in mode else 0.0}})
    assert "deviation: 0.5 for Noisy DFA; 0 for the other rows that it applies to." in paper()[9]


def test_several_values_stand_side_by_side(add, paper, capsys):
    for mode, score, flops in (("BP", 98, 3e6), ("DFA", 97, 2e6)):
        cost = {"flops": flops, "activation_bytes": 1, "rule_bytes": 0, "waits_for": "output"}
        add(mode, test=score, cost=cost)
    lines = paper("--value", "test_accuracy,flops")
    assert re.search(r"test accuracy \(%\) \|.*arithmetic \(MFLOP per sample\) \|$", lines[0])
    assert lines[2:4] == ["| Backprop | **98.00** | 3 |", "| DFA | 97.00 | **2** |"]
    assert re.search(r"Backprop +98.00\* +3\n", capsys.readouterr().out)


def test_the_caption_calls_out_a_winner_at_the_end_of_its_grid(add, paper):
    for lr, (first, second) in zip((1, 2, 3), ((80, 80), (90, 85), (85, 90)), strict=True):
        add("BP", lr=lr, val=first)
        add("DFA", lr=lr, val=second)
    assert "The best rate was the highest tried for DFA." in paper()[5]


def test_a_far_worse_row_is_not_bold_though_three_seeds_cannot_tell_it_apart(add, paper):
    from scipy.stats import ttest_rel

    scores = {"BP": (40, 43, 46), "DFA": (35, 25, 15)}
    assert ttest_rel(*scores.values()).pvalue > 0.05
    for mode, seed in itertools.product(scores, range(3)):
        add(mode, seed, scores[mode][seed])
    assert paper()[2:4] == ["| Backprop | **43.00 ± 3.00** |", "| DFA | 25.00 ± 10.00 |"]


def test_a_swept_setting_goes_across_and_each_column_has_its_best(add, paper):
    for mode, epochs, score in (("BP", 1, 60), ("BP", 9, 95), ("DFA", 1, 70), ("DFA", 9, 90)):
        add(mode, test=score, config={"epochs": epochs})
    assert paper()[:4] == [
        "| Rule | 1 epoch | 9 epochs |",
        "|:--|--:|--:|",
        "| Backprop | 60.00 | **95.00** |",
        "| DFA | **70.00** | 90.00 |",
    ]
    bold = [line.count("**") > 0 for line in paper("--rows", "mode,epochs")[2:6]]
    assert bold == [False, True, True, False]


def test_a_rule_without_the_swept_option_stands_in_every_column(add, paper):
    add("BP", test=85)
    for bits, score in ((1, 70), (None, 90)):
        add("DFA", test=score, config={"mode": {"name": "DFA", "feedback_bits": bits}})
    assert paper()[:4] == [
        "| Rule | Feedback bits 1 | Feedback bits unlimited |",
        "|:--|--:|--:|",
        "| Backprop | **85.00** | 85.00 |",
        "| DFA | 70.00 | **90.00** |",
    ]
    assert "the same runs are repeated" in paper()[5]


def test_variants_of_one_rule_among_many_go_down(add, paper):
    for mode, gain in (("FA", 1), ("DFA", 1), ("DFA", 2), ("DRTP", 1)):
        add(mode, test=80 + gain, config={"mode": {"name": mode, "gain": gain}})
    assert paper()[0] == "| Rule | Feedback gain | d, m |"
    assert paper()[3:5] == ["| DFA | 1 | 81.00 |", "| DFA | 2 | **82.00** |"]


@pytest.mark.parametrize("other", [{"epochs": 100}, {"model": {"name": "m", "width": 999}}])
def test_a_rule_that_had_more_is_not_bold_beside_the_others(add, paper, other):
    shared = {"epochs": 3, "model": {"name": "m", "width": 8}}
    add("BP", test=99, config=shared | other)
    add("FA", test=80, config=shared)
    add("DFA", test=70, config=shared)
    assert ["**" in line for line in paper()[2:5]] == [False, True, False]


@pytest.mark.parametrize(
    ("first", "second", "header"),
    [
        ({"path": "/a/red.csv"}, {"path": "/a/white.csv"}, "red, m | white, m"),
        ({"path": "/a/t.csv"}, {"path": "/b/t.csv"}, "t (a/t.csv), m | t (b/t.csv), m"),
        ({"path": "/a/t.csv"}, {"path": "/a/t.csv"}, "t (111111), m | t (222222), m"),
        (
            {"path": "/t.csv", "target": "x"},
            {"path": "/t.csv", "target": "y"},
            "t (target column x), m | t (target column y), m",
        ),
    ],
)
def test_different_data_never_share_a_column(add, paper, first, second, header):
    for mode, options, digest in (("BP", first, "1" * 9), ("DFA", second, "2" * 9)):
        add(mode, config={"dataset": {"name": "csv", **options}}, data={"fingerprint": digest})
    assert paper()[:4] == [
        f"| Rule | {header} |",
        "|:--|--:|--:|",
        "| Backprop | 90.00 | – |",
        "| DFA | – | 90.00 |",
    ]


def test_nor_do_a_subset_and_the_whole(add, paper, report):
    add("BP", config={"subset": 100})
    add("DFA", config={"subset": None})
    assert paper()[0] == "| Rule | d, subset 100, m | d, subset all, m |"
    assert [row["vs_bp"] for row in report()] == ["", ""]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize(("depths", "environment"), [(1, "table"), (2, "table*"), (8, "table*")])
def test_the_table_fits_a_page_of_two_columns(add, paper, tmp_path, depths, environment):
    for mode, depth, seed in itertools.product(("BP", "DTP", "PC"), range(depths), (0, 1)):
        add(mode, seed, 70 + 20 * seed, config={"model": {"name": "m", "depth": depth}})
    paper()
    assert rf"\begin{{{environment}}}" in (tmp_path / "paper.tex").read_text(encoding="utf-8")
    (tmp_path / "main.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs}\sloppy"
        r"\begin{document}Text.\input{paper}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "main.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Overfull" in done.stdout) == (0, False), done.stdout


def test_a_table_too_long_for_a_column_takes_the_pages_width(add, paper, tmp_path):
    for number, mode in enumerate(MODES):
        add(mode, lr=number + 1)
    paper()
    assert r"\begin{table*}" in (tmp_path / "paper.tex").read_text(encoding="utf-8")


def test_signs_become_latex_and_the_rest_is_warned_of(add, paper, tmp_path, capsys):
    add("BP")
    paper("--rename", "BP=∇ ϵ ≤ ϕ → 𝜆 Łé")
    text = (tmp_path / "paper.tex").read_text(encoding="utf-8")
    for name in ("nabla", "epsilon", "leq", "phi", "rightarrow", "lambda"):
        assert f"\\{name}" in text
    assert "U+" not in text + capsys.readouterr().err
    paper("--rename", "BP=规 ℝ")
    assert "规 as (U+89C4), ℝ as (U+211D)" in capsys.readouterr().err


def test_a_users_text_stays_text():
    assert for_latex(r"$\nabla$ {a_b} 5% & #~^") == (
        r"\$\textbackslash{}nabla\$ \{a\_b\} 5\% \& \#\textasciitilde{}\textasciicircum{}"
    )


def compiled(folder, body):
    (folder / "main.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}" + body + r"\end{document}"
    )
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "main.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    return (folder / "main.log").read_text(errors="replace")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_every_sign_that_is_not_warned_of_compiles(tmp_path):
    signs = [sign for sign in map(chr, range(0x20000)) if not lacking_in_latex(sign)]
    assert set("ÀÆÇÑØßïÿĆčěŁńőŒřśşšűźżž‘’“”—…·άςΥΩ") < set(signs)
    log = compiled(tmp_path, "\n\n".join(for_latex(f"a{sign}{sign}b") for sign in signs))
    assert "Missing character" not in log


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_tabular_and_the_caption_have_files_of_their_own(grid, paper, tmp_path):
    paper()
    whole, tabular, caption = (
        (tmp_path / f"paper{part}.tex").read_text().strip() for part in ("", "-tabular", "-caption")
    )
    assert tabular in whole and "caption" not in tabular
    assert rf"\caption{{{caption}}}" in whole
    compiled(
        tmp_path,
        r"\begin{table}\caption{Mine. \protect\input{paper-caption.tex}}"
        r"\input{paper-tabular.tex}\end{table}\input{paper-caption.tex}",
    )


def test_a_wide_table_is_cut_between_its_groups_of_columns(add, paper, tmp_path):
    for mode, depth, seed in itertools.product(("BP", "DFA"), range(5), (0, 1)):
        add(mode, seed, 70 + seed, config={"model": {"name": "m", "depth": depth}})
    paper("--value", "test_accuracy,vs_bp,gradient_angle")
    parts = re.findall(r"begin\{tabular\}\{l(c+)\}", (tmp_path / "paper.tex").read_text())
    assert len(parts) > 1 and all(len(part) % 3 == 0 for part in parts)


def test_a_data_set_has_no_column_for_a_metric_that_it_lacks(add, paper):
    add(config={"dataset": {"name": "c"}}, data={"fingerprint": "c"})
    add(test_accuracy=None, val_accuracy=None)
    assert paper("--value", "test_accuracy,test_loss")[:3:2] == [
        "| Rule | c, m, test accuracy (%) | c, m, test loss | d, m, test loss |",
        "| Backprop | 90.00 | 1.00 | 1.00 |",
    ]


def test_a_column_has_one_number_of_decimals(add, paper):
    for mode, losses in {
        "BP": (1, 1),
        "FA": (0.98, 1.021),
        "DFA": (1.1, 1.3),
        "KP": (1, 1),
    }.items():
        for seed, loss in enumerate(losses):
            add(mode, seed, test_accuracy=None, val_accuracy=None, test_loss=loss)
    assert paper("--value", "vs_bp")[3:6] == [
        "| FA | 0.0005 ± 0.0290 |",
        "| DFA | 0.2000 ± 0.1414 |",
        "| Kolen–Pollack | 0.0000 ± 0.0000 |",
    ]


def test_backprops_own_angle_does_not_compete(add, paper):
    for mode, angle in (("BP", 0), ("FA", 40), ("DFA", 60)):
        add(mode, angles={"a": {"gradient": angle}})
    lines = paper("--value", "gradient_angle")
    assert lines[2:5] == ["| Backprop | 0.0 |", "| FA | **40.0** |", "| DFA | 60.0 |"]


def test_the_label_is_the_folders_name_with_hyphens(add, report, tmp_path):
    add()
    report()
    report("--out", str(tmp_path / "_Two_ vals.2"))
    assert r"\label{tab:Two-vals-2}" in (tmp_path / "_Two_ vals.2/paper.tex").read_text()
