"""What the figures show, and how their axes come out."""

import itertools
import json

import matplotlib
import numpy as np
import pytest
import yaml
from matplotlib.colors import to_rgb

from fa_runner.files import CONF
from fa_runner.report.charts import charts
from fa_runner.report.comparison import compare
from fa_runner.report.draw import _STYLE, LOOKS, _draw, styles
from fa_runner.report.words import value_in_words
from fa_runner.store.format import MODES
from fa_runner.store.runs import find_runs


@pytest.fixture
def drawn(tmp_path):
    return lambda: {chart.name: chart for chart in charts(compare(find_runs([tmp_path]), ["lr"]))}


def means(line):
    return [(x, spread.mean) for x, spread in line.points]


def tick_labels(chart):
    return [label.get_text() for label in _draw(chart).axes[0].get_xticklabels()]


def test_the_listed_rules_have_a_name_and_a_look_of_their_own():
    assert set(MODES) == set(LOOKS)
    assert len({value_in_words("mode.name", mode) for mode in MODES}) == len(MODES) == 31
    assert len({look[1:] for look in LOOKS.values()}) == 31  # in black and white too
    for first, second in itertools.combinations(LOOKS.values(), 2):
        assert np.linalg.norm(np.subtract(to_rgb(first[0]), to_rgb(second[0]))) > 0.15
    labels = {f"{mode} {n}": mode for mode in ("DFA", "mine", "yours") for n in range(8)}
    assert len({repr(style) for style in styles(labels).values()}) == len(labels)


def test_the_built_in_rules_are_known_by_their_classes():
    """The report relabels a run whose class is not its mode's."""
    for path in (CONF / "mode").glob("*.yaml"):
        options = yaml.safe_load(path.read_text(encoding="utf-8"))
        assert options.get("mode", options)["_target_"].lower().endswith(f".{path.stem.lower()}")


def test_angles_leave_out_backprop_and_each_nets_own_output_layer(add, drawn):
    flat = {name: {"gradient": 0.0} for name in ("a", "b", "out")}
    add("BP", angles=flat, config={"depth": 2})
    add("FA", config={"depth": 2})
    add("DFA", angles={"z": {"gradient": 5}, "a": flat["a"]}, output_layers=["a"])
    (panel,) = drawn()["angles"].panels
    assert [line.mode for line in panel.lines] == ["FA"]
    by_depth = drawn()["angle-by-depth"].panels[0].lines
    assert list(map(means, by_depth)) == [[(1, 40), (2, 60)], [(1, 5)]]


def test_null_keeps_its_point(add, drawn):
    for bits, test in ((1, 70), (4, 80), (None, 90)):
        add("DFA", test=test, config={"mode": {"name": "DFA", "bits": bits}})
    chart = drawn()["score-by-mode.bits"]
    assert tick_labels(chart) == ["1", "4", "none"]
    assert [list(line.get_ydata()) for line in _draw(chart).axes[0].lines] == [[70, 80], [90]]


def test_the_score_against_a_swept_size(add, drawn):
    for width, dropout in itertools.product((1000, 30, 200), (0, 0.5)):
        model = {"name": "m", "hidden": [width] * 2, "dropout": dropout}
        add(test=width / 10 - dropout, config={"model": model}, parameters=width**2)
    assert tick_labels(drawn()["score-by-model.hidden"]) == ["2×30", "2×200", "2×1000"]
    assert list(map(means, drawn()["score-by-parameters"].panels[0].lines)) == [
        [(900, 3), (40000, 20), (10**6, 100)],
        [(900, 2.5), (40000, 19.5), (10**6, 99.5)],
    ]


def test_bands_stay_on_a_log_axis_and_epochs_are_whole(add, drawn):
    for seed, last in enumerate((1e-4, 1e-4, 5e-3)):
        records = [{"step": e, "epoch": e, "train/loss": v} for e, v in ((1, 2.0), (2, last))]
        (add(seed=seed) / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    axes = _draw(drawn()["curves"]).axes[0]
    assert axes.get_yscale() == "log"
    assert axes.collections[0].get_paths()[0].vertices[:, 1].min() == 1e-4
    assert all(tick == round(tick) for tick in axes.get_xticks())


def test_a_figure_of_an_earlier_table_is_removed(add, report, tmp_path):
    add()
    (tmp_path / "figures").mkdir()
    for name in ("score-by-lr.png", "mine.png"):
        (tmp_path / "figures" / name).touch()
    report()
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["mine.png"]


def test_a_sweep_of_width_and_depth_has_a_line_for_each_width(add, drawn):
    for width, depth in itertools.product((8, 32), (1, 2, 3)):
        model = {"name": "mlp", "hidden": None, "width": width, "depth": depth}
        add(test=width + depth, config={"model": model}, parameters=depth * width**2)
    for name in ("score-by-model.depth", "score-by-parameters"):
        lines = drawn()[name].panels[0].lines
        assert [line.label for line in lines] == ["Backprop, width 8", "Backprop, width 32"]
        assert [[mean for _, mean in means(line)] for line in lines] == [[9, 10, 11], [33, 34, 35]]


def test_figures_of_all_rules_fit_a_column_and_no_labels_collide(add, drawn):
    for index, (mode, gain) in enumerate(itertools.product(MODES, (1e-5, 1.1e-5, 1.2e-5, 0.5))):
        cost = {"flops": 1e6 + index, "step_bytes": 8 * index, "rule_bytes": 0, "waits_for": ""}
        add(mode, lr=gain, val=gain, test=index / 2, config={"batch_size": 8}, cost=cost)
    for name in ("score-by-lr", "score-by-cost"):
        with matplotlib.rc_context(_STYLE):
            figure = _draw(drawn()[name])
            figure.draw_without_rendering()
            assert figure.get_figwidth() <= 5.5
            for axes in figure.axes:
                ticks = (label for label in axes.get_xticklabels() if label.get_visible())
                boxes = [it.get_window_extent() for it in (*figure.legends, *axes.texts, *ticks)]
                assert all(0 <= box.x0 < box.x1 <= figure.bbox.x1 for box in boxes)
                assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    named = {text.get_text() for text in figure.axes[0].texts}
    assert named == {value_in_words("mode.name", mode) for mode in MODES}


def test_a_sweep_of_several_rules_over_depth_has_a_panel_or_a_line_for_each(add, drawn):
    for mode, depth in itertools.product(("BP", "FA", "DFA"), (2, 4, 16)):
        add(mode, test=90 - depth, config={"model": {"name": "m", "depth": depth}})
    curves = drawn()["curves"].panels
    assert [panel.title for panel in curves] == ["depth 2", "depth 4", "depth 16"]
    assert {tuple(line.label for line in panel.lines) for panel in curves} == {
        ("Backprop", "FA", "DFA")
    }
    chart = drawn()["score-by-model.depth"]
    assert (chart.x_label, chart.caption) == ("depth", "The test score against the depth.")
    assert list(map(means, chart.panels[0].lines)) == [[(2, 88), (4, 86), (16, 74)]] * 3


def test_a_sweep_of_one_rules_noise_shows_backprop_as_a_line(add, drawn):
    add(
        "BP", test=95, config={"mode": {"name": "BP", "noise_std": 0}}, no_effect=["mode.noise_std"]
    )
    for noise in (0, 1, 3):
        add("DFA", test=90 - noise, config={"mode": {"name": "DFA", "noise_std": noise}})
    chart = drawn()["score-by-mode.noise_std"]
    assert chart.x_label == "feedback noise deviation"
    assert [list(line.get_ydata()) for line in _draw(chart).axes[0].lines] == [
        [95, 95],
        [90, 89, 87],
    ]
    assert len(drawn()["curves"].panels) == 1


def test_a_point_at_chance_has_its_mark(add, drawn):
    for depth, test in ((2, 90), (4, 10)):
        chance = {"levels": {"accuracy": 15}}
        add(test=test, config={"model": {"name": "m", "depth": depth}}, chance=chance)
    (text,) = _draw(drawn()["score-by-model.depth"]).axes[0].texts
    assert (text.get_text(), text.xy) == ("‡", (4, 10))


@pytest.mark.parametrize(("last", "scale"), [(0.15, "log"), (0.3, "linear"), (-1, "linear")])
def test_losses_that_span_a_factor_of_five_get_a_log_axis(add, drawn, last, scale):
    records = [{"step": e, "epoch": e, "train/loss": v} for e, v in ((1, 0.9), (2, last))]
    (add() / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    axes = _draw(drawn()["curves"]).axes[0]
    low, high = axes.get_ylim()
    assert axes.get_yscale() == scale
    assert sum(low <= tick <= high for tick in axes.get_yticks()) >= 2


def test_a_legend_that_wraps_reads_row_by_row(add, drawn):
    for mode in MODES[:7]:
        add(mode)
    chart = drawn()["curves"]
    with matplotlib.rc_context(_STYLE):
        figure = _draw(chart)
        figure.draw_without_rendering()
        boxes = {text.get_text(): text.get_window_extent() for text in figure.legends[0].texts}
    read = sorted(boxes, key=lambda name: (-round(boxes[name].y0), boxes[name].x0))
    assert boxes[read[0]].y0 > boxes[read[-1]].y1
    assert read == [line.label for line in chart.panels[0].lines]
