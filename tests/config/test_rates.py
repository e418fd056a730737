"""The table of rates, what follows from it, and the command that makes it again."""

import importlib
import shlex

import pytest
import yaml

from fa_runner.config.rates import TABLE, rate_table, read_table
from fa_runner.files import CONF

ENTRIES = rate_table().entries
TINY = ("model.hidden=[6]", "batch_size=700", "alignment.every=0")
HINT = "To search the rates instead of borrowing them:"


@pytest.fixture
def own_file(tmp_path):
    def write(name, content):
        path = tmp_path / f"{name}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
        return "--config-dir", str(tmp_path)

    return write


@pytest.fixture
def remake(monkeypatch):
    monkeypatch.syspath_prepend(CONF.parent)
    return importlib.import_module("benchmarks.rates")


def rate_of(configs, *arguments):
    config = configs(*arguments)[0]
    return config["lr"], config["lr_source"]


@pytest.mark.parametrize("name", [n for n, it in ENTRIES.items() if it.tuned or it.published])
def test_an_entrys_setting_is_what_its_name_gives(configs, name):
    """If a default changes, this fails: tune the entry again, or move its rates to `borrowed`."""
    entry = ENTRIES[name]
    source = "tuned" if entry.tuned else "published"
    rule, rate = next(iter((entry.tuned or entry.published).items()))
    words = [f"experiment={name}"]
    if "-" in name:
        dataset, model, optimizer = name.split("-")
        words = [f"dataset={dataset}", f"model={model}", f"optimizer={optimizer}"]
    if name.startswith("text-"):
        words, source = [*words, "dataset.path=plays.txt"], "borrowed"
    assert rate_of(configs, *words, f"mode={rule}") == (rate, source)


def test_the_table_names_each_rule_once_and_only_rules_that_exist():
    rules = {path.stem for path in (CONF / "mode").iterdir()}
    assert set(rate_table().slower_at_depth) <= rules
    for entry in ENTRIES.values():
        named = [*entry.tuned, *entry.published, *entry.borrowed]
        assert len(named) == len(set(named))
        assert set(named) <= {*rules, "default"}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("dataset=fashion_mnist mode=F3", (0.01, "borrowed")),
        ("mode=DRTP epochs=30", (0.01, "tuned")),
        ("mode=DRTP epochs=29", (0.01, "borrowed")),
        ("mode=DRTP preconditioner=kfac optimizer=adam", (0.01, "borrowed")),
        ("preconditioner=kfac vars.kfac_lr=0.2", (0.2, "given")),
        ("experiment=biotorch_mnist model=mlp", (0.001, "borrowed")),
        ("experiment=drtp_synthetic dataset=synth_regression", (5e-4, "published")),
        ("-m experiment=softhebb_cifar10 vars.filters=learned", (0.001, "published")),
    ],
)
def test_a_commands_rate_and_its_source(configs, command, expected):
    assert rate_of(configs, *command.split()) == expected


def test_an_option_of_some_swept_choices_does_not_change_a_deep_mlps_rate(configs):
    swept = ("preconditioner=none,kfac", "preconditioner.damping=1")
    jobs = configs("-m", "mode=BP", "model.depth=16", *swept)
    # 0.003 and 0.01, times 100 / (16 √500)
    assert [job["lr"] for job in jobs] == [0.00084, 0.0028]


@pytest.mark.parametrize(
    ("content", "typed", "expected"),
    [
        ("lr: 0.003", [], (0.003, "given")),
        ("lr: 0.02\nlr_source: published", ["mode=FA"], (0.02, "published")),
        ("lr: 0.02\nlr_source: published", ["epochs=2"], (0.02, "borrowed")),
        ("defaults: [paper, _self_]\nlr: 0.03", [], (0.03, "given")),
        ("defaults: [drtp_mnist, _self_]\nlr: 0.03", [], (0.03, "given")),
        ("defaults: [drtp_mnist, _self_]\nepochs: 3", [], (1.5e-4, "borrowed")),
    ],
)
def test_a_users_preset(configs, own_file, content, typed, expected):
    own_file("experiment/paper", "lr: 0.5\nlr_source: published")
    folder = own_file("experiment/mine", content)
    assert rate_of(configs, *folder, "experiment=mine", *typed) == expected


def test_a_users_preset_takes_no_rate_from_ours_of_the_same_name(configs, own_file):
    folder = own_file("experiment/drtp_mnist", "epochs: 3")
    assert rate_of(configs, *folder, "experiment=drtp_mnist") == (0.003, "borrowed")


def test_the_rate_in_a_users_rule_beats_the_table(configs, own_file):
    content = "# @package _global_\nmode:\n  _target_: mine.Rule\nlr: 0.07"
    assert rate_of(configs, *own_file("mode/mine", content), "mode=mine") == (0.07, "given")


@pytest.mark.zoo
def test_a_table_with_borrowed_rates_prints_the_command_that_searches_them(fa_run):
    borrowed = fa_run("-m", "mode=BP,DFA", *TINY)
    (command,) = [line for line in borrowed.out.splitlines() if line.endswith(" lr=search")]
    assert f"{HINT}\n{borrowed.results[0]['command']} lr=search\n" in borrowed.out
    words = [word for word in shlex.split(command)[1:] if not word.startswith("output_dir=")]
    searched = fa_run(*words, "search.trials=2")
    assert [row["trials"] for row in searched.table] == ["2", "2"]
    assert HINT not in searched.out


def test_a_single_run_with_a_borrowed_rate_prints_it_too(fa_run):
    outcome = fa_run(*TINY)
    assert f"{HINT}\n{outcome.result['command']} lr=search\n" in outcome.out


@pytest.mark.parametrize(
    "words", ["lr=0.01", "val_fraction=0", "experiment=dtp_mnist dataset=digits mode=BP"]
)
def test_no_search_is_offered_for_a_given_rate_or_a_papers_protocol(fa_run, words):
    outcome = fa_run(*TINY, *words.split())
    assert outcome.status == 0
    assert HINT not in outcome.out


def test_the_table_is_written_as_it_was_read(remake, tmp_path):
    copy = tmp_path / "rates.yaml"
    copy.write_bytes(TABLE.read_bytes())
    remake.write_table(read_table(copy), copy)
    assert read_table(copy) == rate_table()
    assert copy.read_text("utf-8").startswith("# The learning rates")


@pytest.mark.zoo
def test_one_command_tunes_an_entry_again(remake, fa_run, tmp_path):
    entry = {
        "settings": [" ".join([*TINY, "epochs=1"])],
        "search": "lr=search search.trials=2",
        "tuned": {"BP": 1.0},
        "borrowed": {"DFA": 1.0, "default": 1.0},
    }
    path = tmp_path / "rates.yaml"
    path.write_text(
        yaml.safe_dump({"slower_at_depth": [], "spoil_pretrained": [], "entries": {"tiny": entry}})
    )
    remake.main(["--table", str(path), "--rules", "BP,DFA", "wandb.mode=disabled", "device=cpu"])

    grid = fa_run("-m", *TINY, "mode=BP,DFA", "lr=1e-3,1e-2")
    remade = read_table(path).entries["tiny"]
    assert remade.tuned == {row["mode"]: float(row["lr"]) for row in grid.table}
    assert remade.borrowed == {"default": 1.0}
    with pytest.raises(SystemExit):
        remake.main(["--table", str(path), "epochs=2"])
