"""A caption names all that can change a score, in words."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest

from fa_runner.cli.report import main
from fa_runner.store.format import GROUPS, flatten

# Where and how a run is done, measured and shown. No score depends on them.
HARMLESS = re.compile(
    r"device|threads|stack|data_dir|output_dir|dry_run|tune|lr_source|checkpoint_seconds"
    r"|(alignment|search|limits|wandb)\..*|dataset\.(workers|memory_limit_mb)"
)
TINY = ("epochs=1", "batch_size=700")
TABLE = ("dataset=csv", "dataset.path=t.csv", "dataset.target=y")


def caption_of(folder):
    return (folder / "paper.md").read_text(encoding="utf-8").split("\n\n")[1]


def with_another(result, key):
    """A copy of the result in which this setting has a value that stands nowhere else."""
    result = copy.deepcopy(result)
    *owners, name = key.split(".")
    section = result["config"]
    for owner in owners:
        section = section[owner]
    value = section.get(name)
    if isinstance(value, bool):
        section[name] = not value
    elif key in ("mode.layers", "lr_scale", "metric"):
        section[name] = {"fc1": "zebra"}
    elif key == "mode.error_at":
        section[name] = "features"
    elif isinstance(value, str) or key.endswith(("path", "tokenizer", "init_from")):
        section[name] = "zebra"
    else:
        section[name] = [773] if isinstance(value, list) else 0.773 if "lr" in key else 773
    result["seed"] = result["config"]["seed"]
    return result, section[name]


@pytest.mark.parametrize(
    "words",
    [
        ("mode=DFA",),
        pytest.param(("mode=PC", "model=cnn", "scheduler=multistep"), marks=pytest.mark.zoo),
        pytest.param(("mode=DRTP", "preconditioner=kfac", *TABLE), marks=pytest.mark.zoo),
    ],
)
def test_each_setting_that_is_changed_shows_in_the_paper(fa_run, monkeypatch, words):
    Path("t.csv").write_text("a,y\n" + "".join(f"{i / 7},{'xy'[i % 2]}\n" for i in range(60)))
    outcome = fa_run(*words, *TINY)
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    path = outcome.result["folder"] / "result.json"
    result = json.loads(path.read_text())
    keys = [*flatten(result["config"]), "a_future_key", "mode.a_future_option", "output_lr"]
    keys = [key for key in keys if not (HARMLESS.fullmatch(key) or key in result["no_effect"])]
    assert len(keys) > 50

    def paper():
        assert main([str(outcome.folder), "--tune", "none"]) == 0
        return (outcome.folder / "paper.md").read_text(encoding="utf-8").split("\n\n-")[0]

    plain = paper()
    for key in keys:
        changed, value = with_another(result, key)
        path.write_text(json.dumps(changed))
        alone = paper()
        assert alone != plain, key
        if not isinstance(value, bool) and key not in ("init_from", "mode.error_at"):
            assert re.search("zebra|773", alone), key
        assert not re.search(rf"\b({'|'.join(GROUPS)})\.[a-z_]|null|[a-z]_[a-z]", alone), key


def test_a_run_at_its_defaults_has_a_short_caption_with_the_sizes_of_its_splits(fa_run):
    outcome = fa_run("mode=BP", "epochs=1", "alignment.every=100")
    assert caption_of(outcome.folder).startswith(
        "Test accuracy (%): 1 seed. Digits (scikit-learn): 1,294 training, 144 validation and 359 "
        "test samples. All rows have 1 epoch, batch size 64, Adam and a linear schedule. Scores "
        "are those of the best epoch on validation."
    )


def test_what_all_rows_share_is_named(fa_run):
    outcome = fa_run("-m", "mode=BP,DFA", "subset=137", "mode.weight_bits=2", "seed=5", *TINY)
    caption = caption_of(outcome.folder)
    assert all(part in caption for part in ("1 seed (5)", "subset 137", "weight bits 2"))


@pytest.mark.parametrize(
    ("content", "source"),
    [
        ("seed: 3\nthreads: 1", "tuned"),
        ("model:\n  hidden: [7, 7, 7]", "borrowed"),
        ("batch_size: 999", "borrowed"),
        ("mode:\n  gain: 2.0", "borrowed"),
        ("defaults: [tour]\nmodel:\n  dropout: 0.5", "borrowed"),
        ("defaults: [tour]\nseed: 3", "tuned"),
        ("lr: 0.5\nlr_source: tuned", "borrowed"),
    ],
)
def test_a_rate_is_tuned_only_for_its_very_setting(configs, tmp_path, content, source):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(content)
    assert configs("--config-dir", str(tmp_path), "experiment=mine")[0]["lr_source"] == source


def test_no_rate_is_tuned_for_a_users_text(configs):
    assert configs("dataset=text", "dataset.path=mine.txt", "mode=BP")[0]["lr_source"] == "borrowed"


def test_the_caption_checks_a_stored_claim_that_a_rate_was_tuned(add, paper, configs):
    (config,) = configs("mode=BP")
    folder = add(config=config)
    assert "tuned in advance" in paper()[4]
    shutil.rmtree(folder)
    add(config=config | {"batch_size": 999})
    assert "tuned in advance" not in paper()[4]


def test_the_paper_does_not_show_its_authors_folders(add, paper):
    dataset = {"name": "csv", "path": "/home/ada/t.csv", "test_path": "/home/ada/held.csv"}
    add(config={"dataset": dataset}, data={"source": dataset["path"]})
    text = "\n".join(paper())
    assert "test file held.csv" in text and "ada" not in text


def test_a_users_class_does_not_pass_for_the_choice_whose_name_it_has(add, paper):
    model = {"name": "mlp", "_target_": "mine.Net"}
    add(config={"model": model, "optimizer": {"name": "adam", "_target_": "torch.optim.Adagrad"}})
    assert paper()[0] == "| Rule | d, Net |"
    assert "All rows have Adagrad" in paper()[4]


def test_a_time_that_is_a_share_of_a_stack_says_so(add, report, tmp_path):
    add("BP", seconds_per_epoch=2.0, stacked=1)
    add("DFA", seconds_per_epoch=0.5, stacked=4)
    assert [row["stacked"] for row in report()] == ["1", "4"]
    text = (tmp_path / "comparison.md").read_text(encoding="utf-8")
    assert "| 2.00 |" in text and r"| 0.50\* |" in text
    assert "equal share of that of a stack of up to 4 runs" in text


def test_many_chosen_rates_are_given_as_a_range_and_can_fill_the_cells(add, paper):
    for best, mode in enumerate(("BP", "FA", "DFA", "DRTP", "KP"), start=1):
        for lr in range(7):
            add(mode, lr=lr + 0.5, val=90 - abs(lr - best))
    add("local", lr=0.01)
    assert (
        "Learning rate: 0.01 for Local (pred); from 1.5 to 5.5 for the others. For Local (pred), "
        "each rate was set by hand. For the others, the learning rate was chosen on the validation "
        "set, from 7 settings. So the rows had unequal budgets."
    ) in paper()[9]
    assert paper("--value", "lr")[2:4] == ["| Backprop | 1.5 |", "| FA | 2.5 |"]


def test_a_sweep_of_subsets_is_one_data_set(fa_run):
    outcome = fa_run("-m", "mode=BP,DFA", "subset=200,600", "model.hidden=[4]", *TINY)
    text = (outcome.folder / "paper.md").read_text(encoding="utf-8")
    assert text.startswith("| Rule | Digits, subset 200, MLP | Digits, subset 600, MLP |")


def test_two_test_files_of_one_name_are_told_apart_once(add, paper):
    for folder in "xy":
        dataset = {"name": "csv", "path": "/t.csv", "test_path": f"/a/{folder}/test.csv"}
        add(config={"dataset": dataset}, data={"fingerprint": folder * 9})
    lines = paper()
    assert lines[0] == "| Rule | t (test file x/test.csv), m | t (test file y/test.csv), m |"
    assert "test file test.csv" not in lines[4] and "Test file:" not in lines[4]


def test_runs_from_another_run_and_from_scratch_have_headings(add, paper):
    for mode in ("BP", "DFA"):
        add(mode, config={"epochs": 1})
        config = {"epochs": 1, "init_from": "/first", "init_digest": "abcdef12"}
        add(mode, config=config, origin={"mode": "BP", "epoch": 3})
    header = "| Rule | First weights from Backprop, epoch 3 | First weights random |"
    assert paper()[0] == header
    assert "another run" not in "".join(paper("--only", "init_from=null"))


def test_an_option_of_one_choice_stands_under_that_choice(add, paper):
    for mode in ("BP", "DFA"):
        add(mode, config={"preconditioner": {"name": "none"}})
        for damping in (1, 3):
            add(mode, config={"preconditioner": {"name": "kfac", "damping": damping}})
    assert paper()[0] == (
        "| Rule | K-FAC, preconditioner damping 1 | K-FAC, preconditioner damping 3 "
        "| No preconditioner |"
    )


def test_the_inner_rule_is_named_only_where_a_layer_learns_by_it(add, paper):
    for mode, signal in (("DFA", "DFA at tap act1"), ("DRTP", "FA from fc2")):
        wiring = [{"layer": "fc1", "kind": "linear", "signal": signal}]
        add(mode, config={"mode": {"name": mode, "inner": "FA"}}, wiring=wiring)
    assert "Under DRTP, layers that the rule does not reach directly learn by FA." in paper()[5]
    for mode in ("F3", "noisyDFA", "KP"):
        add(mode, config={"mode": {"name": mode, "inner": "FA"}}, wiring=wiring)
    assert "Layers that a rule does not reach directly learn by FA." in paper()[8]


def test_an_mlp_has_its_sizes_in_either_form(add, paper):
    add(config={"model": {"name": "mlp", "hidden": [8, 8], "width": None, "depth": None}})
    add(config={"model": {"name": "mlp", "hidden": None, "width": 4, "depth": 12}})
    assert paper()[0] == "| Rule | Hidden widths 2×8 | Hidden widths 12×4 |"


def test_a_row_is_not_named_by_an_option_that_it_lacks(add, paper):
    add("BP", lr=0.5)
    for clip in (2, None):
        add("DFA", config={"mode": {"name": "DFA", "clip": clip}})
    add("FA", lr=0.7, config={"mode": {"name": "FA", "clip": 2}})
    add("FA", config={"mode": {"name": "FA", "clip": None}})
    assert "0.5 for Backprop; 0.7 for FA (clip 2); 0.1 for the others" in paper()[6]


def test_searches_that_differ_only_in_range_share_a_sentence(add, paper, tmp_path):
    (tmp_path / "a/searches").mkdir(parents=True)
    for mode, high in (("BP", 0.3), ("FA", 0.3), ("DFA", 1)):
        trials = [{"run": add(mode, lr=lr).name, "values": {"lr": lr}} for lr in (0.1, 0.2, high)]
        record = {"format": 3, "budget": 3, "keys": ["lr"], "trials": trials, "winner": 1}
        record["ranges"] = {"lr": {"low": 0.1, "high": high, "log": True}}
        (tmp_path / f"a/searches/{mode}.json").write_text(json.dumps(record))
    assert (
        "The learning rate was chosen on the validation set, from 3 trials on the first seed "
        "(0.1 to 1 for DFA; 0.1 to 0.3 for the others; all on a log scale)."
    ) in paper()[6]


def test_only_the_costs_that_are_shown_are_explained(add, paper):
    add(cost={"flops": 1, "step_bytes": 1, "activation_bytes": 1, "rule_bytes": 0, "waits_for": ""})
    for value in ("flops", "step_bytes", "rule_bytes"):
        caption = paper("--value", value)[4]
        assert ("Arithmetic is" in caption) == (value == "flops")
        assert ("A step's memory is" in caption) == (value == "step_bytes")
