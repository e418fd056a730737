"""Python's None as a value, and values that are nested too deeply."""

from pathlib import Path

import pytest
import yaml

from fa_runner.store.format import flatten

TABLE = ("dataset=csv", "dataset.path=t.csv", "dataset.target=y")


@pytest.mark.parametrize(
    ("word", "by_hand", "by_agent"),
    [
        ("clip_norm=None", [None], [None]),
        ("clip_norm=None,1", [None, 1], [None, 1]),
        ("init_from=None", [None], [None]),
        ("dataset.tokenizer=None", [None], [None]),
        ("+model.own=[1, None,[None]]", [[1, None, [None]]], [[1, None, [None]]]),
        ("+model.own=[{None:None}]", [[{"None": None}]], [[{"None": None}]]),
        ("+model.own=['None','a,None',Nones]", *[[["None", "a,None", "Nones"]]] * 2),
        ("dataset.target=None", ["None"], ["None"]),
        ("dataset.missing=[None]", [["None"]], [["None"]]),
        ("dataset.missing=None", ["None"], [None]),
        ("dataset.text_column='None'", ["None"], ["None"]),
    ],
)
def test_none_is_null_unless_it_is_a_text(fa_run, monkeypatch, word, by_hand, by_agent):
    for expected in (by_hand, by_agent):
        outcome = fa_run("-m", *TABLE, word, "--cfg")
        assert outcome.status == 0, outcome.err
        key = word.partition("=")[0].lstrip("+")
        assert [flatten(job)[key] for job in yaml.safe_load_all(outcome.out)] == expected
        monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")


def test_none_is_still_a_path_and_a_preconditioner(fa_run):
    config = yaml.safe_load(fa_run("data_dir=None", "preconditioner=None", "--cfg").out)
    assert (Path(config["data_dir"]).name, config["preconditioner"]["name"]) == ("None", "none")


def brackets(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(f"vars:\n  a: {brackets(100)}", id="100 lists"),
        pytest.param(f"vars:\n  a: {brackets(3000)}", id="3000 lists"),
        pytest.param(f"vars{'.a' * 400}: 1", id="dots"),
        pytest.param("vars: &itself\n  a: *itself", id="alias"),
    ],
)
def test_deep_yaml_is_refused_in_words(fa_run, tmp_path, content):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "deep.yaml").write_text(content)
    refusal = fa_run.error("-cd", str(tmp_path), "experiment=deep", "--cfg")
    assert "deep.yaml" in refusal
    assert "nested too deeply" in refusal


def test_so_is_a_deep_value_in_the_command(fa_run):
    assert "nested too deeply" in fa_run.error(f"+vars.a={brackets(400)}", "--cfg")
