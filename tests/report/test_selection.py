"""fa-report's --only, --without and --rename."""

import itertools
import json

import pytest

from fa_runner.cli.report import main
from fa_runner.report.charts import charts
from fa_runner.report.comparison import compare
from fa_runner.report.selection import Selection
from fa_runner.store.runs import find_runs

SCORES = {"BP": 95, "FA": 80, "DFA": 90}


@pytest.fixture
def sweep(add):
    for mode, depth, lr in itertools.product(SCORES, (2, 4), (0.1, 0.2, 0.3)):
        model = {"name": "m", "depth": depth, "hidden": [8] * depth}
        add(mode, test=SCORES[mode] - depth, lr=lr, val=lr == 0.2, config={"model": model})


def test_rows_are_chosen_ordered_and_named_in_every_table(sweep, paper, report, tmp_path):
    words = (
        "--only mode=dfa,Backprop --only model.depth=4,2 --rename DFA=Ours --rename depth=layers"
    )
    assert paper(*words.split())[:4] == [
        "| Rule | Layers 4 | Layers 2 |",
        "|:--|--:|--:|",
        "| Ours | 86.00 | 88.00 |",
        "| Backprop | **91.00** | **93.00** |",
    ]
    assert "from 3 settings" in paper(*words.split())[5]
    assert [row["mode"] for row in report(*words.split())] == ["Ours", "Ours", "BP", "BP"]
    for name in ("comparison.md", "comparison.tex", "paper.tex", "report.html"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert "Ours" in text and "FA" not in text.replace("K-FAC", "")


def test_and_in_every_figure(sweep, tmp_path):
    selection = Selection.of_flags(["mode=DFA,FA"], [], ["DFA=Ours"])
    drawn = charts(compare(find_runs([tmp_path]), ["lr"], selection=selection))
    assert {"curves", "angles", "score-by-lr", "score-by-model.depth"} < {it.name for it in drawn}
    for panel in (panel for chart in drawn for panel in chart.panels):
        assert [(line.mode, line.label) for line in panel.lines] == [("DFA", "Ours"), ("FA", "FA")]


def test_a_value_that_is_left_alone_moves_into_the_caption(sweep, paper):
    lines = paper("--only", "model.hidden=[8, 8]")
    assert lines[0] == "| Rule | d, m |"
    assert "depth 2" in lines[6]


def test_a_baseline_that_is_left_out_still_gives_the_differences(sweep, paper):
    lines = paper("--without", "mode=BP", "--value", "vs_bp")
    assert lines[2:5] == ["| FA | −15.00 | −15.00 |", "| DFA | −5.00 | −5.00 |", ""]


def test_a_rule_is_kept_whatever_is_asked_of_an_option_that_it_lacks(add, report):
    add("BP")
    for gain in (1, 2):
        add("DFA", test=gain, config={"mode": {"name": "DFA", "gain": gain}})
    assert [row["test_accuracy"] for row in report("--only", "mode.gain=2")] == ["90.0", "2.0"]


def test_the_record_of_a_search_is_kept(add, paper, tmp_path):
    (tmp_path / "a/searches").mkdir(parents=True)
    for mode in ("BP", "DFA"):
        trials = [{"run": add(mode, lr=lr).name, "values": {"lr": lr}} for lr in (0.1, 0.2, 0.3)]
        record = {"format": 3, "budget": 3, "keys": ["lr"], "trials": trials, "winner": 1}
        record["ranges"] = {"lr": {"low": 1e-5, "high": 1, "log": True}}
        (tmp_path / f"a/searches/{mode}.json").write_text(json.dumps(record))
    caption = paper("--only", "mode=DFA")[4]
    assert "from 3 trials on the first seed (1×10⁻⁵ to 1 on a log scale)" in caption


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--only mode=DAF", "Did you mean 'DFA'"),
        ("--only model.dpeth=2", "Did you mean 'model.depth'"),
        ("--without model.depth=3", "no row has model.depth=3"),
        ("--only DFA", "KEY=A,B"),
        ("--only lr=0.1", "--tune none"),
        ("--only mode=FA --without mode=FA", "leave no row"),
        ("--rename DAF=x", "Did you mean 'DFA'"),
        ("--rename dpeth=x", "Did you mean 'depth'"),
        ("--rename FA=DFA", "two values of mode"),
    ],
)
def test_a_selection_that_cannot_be_is_refused(sweep, tmp_path, capsys, words, message):
    assert main([str(tmp_path), *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_namesakes_are_offered_and_have_only_their_new_names(add, paper, tmp_path, capsys):
    for target in "xy":
        dataset = {"name": "csv", "path": "frame.csv", "target": target}
        add(config={"dataset": dataset}, data={"fingerprint": target, "source": "frame"})
    assert main([str(tmp_path), "--rename", "frame=Cars"]) == 2
    offer = "are 'frame (target column x)', 'frame (target column y)', 'm', 'Backprop'."
    assert offer in " ".join(capsys.readouterr().err.split())
    words = "--rename", "frame (target column x)=Cars", "--rename", "frame (target column y)=Birds"
    assert "frame" not in "".join(paper(*words))
