"""Single runs and sweeps through fa-run."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from commands import QUICK, USER_CONF, Process, read_checkpoint, read_metrics, read_results
from loops import settings_for
from nets import ALL_MODES, ENERGIES, MODES, assert_same, in_zoo
from sklearn.datasets import load_digits

import fa_runner
from fa_runner.data.splits import Data
from fa_runner.files import CONF
from fa_runner.training.setup.model import build_model

SMALL = "model.hidden=[32,32]"
RUINED_AT_THE_END = (SMALL, "epochs=6", "scheduler=multistep", "scheduler.gamma=100")
EXAMPLE_CONF = str(Path(__file__).parents[2] / "examples" / "conf")


def options(group):
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def test_a_sweep_ends_with_a_tuned_table_and_a_report(tmp_path, monkeypatch):
    sweep = ["mode=bp,FA,dfa,DRTP", "-m", "lr=3e-4,1e-2,3e-3", "seed=0,1", SMALL, *QUICK]
    monkeypatch.chdir(tmp_path)
    done = Process(*sweep, figures=True).wait()
    assert done.status == 0, done.err
    (folder,) = (tmp_path / "outputs").iterdir()
    assert done.out.index("Each layer's signal") < done.out.index("vs BP")
    assert "\x1b" not in done.out
    results = read_results(folder)
    rows = list(csv.DictReader((folder / "comparison.csv").open(encoding="utf-8")))
    assert [row["mode"] for row in rows] == ["BP", "FA", "DFA", "DRTP"]
    for row in rows:

        def mean(key, lr, mode=row["mode"]):
            return sum(r[key] for r in results if (r["mode"], r["lr"]) == (mode, lr)) / 2

        best = max((3e-4, 1e-2, 3e-3), key=lambda lr: mean("val_accuracy", lr))
        assert (float(row["lr"]), row["n"]) == (best, "2")
        assert float(row["test_accuracy"]) == pytest.approx(mean("test_accuracy", best))
    made = {path.name for path in [*folder.iterdir(), *(folder / "figures").iterdir()]}
    assert made >= {
        "comparison.md",
        "comparison.tex",
        "report.html",
        "angles.pdf",
        "score-by-lr.png",
    }


def test_the_result_is_that_of_the_best_validation_epoch(fa_run):
    result = fa_run(*RUINED_AT_THE_END).result
    epochs = [record for record in read_metrics(result) if "val/loss" in record]
    best = max(epochs, key=lambda record: (record["val/accuracy"], -record["val/loss"]))
    assert best is not epochs[-1]
    assert (result["test_accuracy"], result["test_loss"]) == (
        best["test/accuracy"],
        best["test/loss"],
    )
    assert result["format"] == 3
    assert result["seconds_per_epoch"] > 0
    assert set(result["angles"]["fc1"]) == {"gradient", "delta", "weight", "projection"}
    assert yaml.safe_load((result["folder"] / "config.yaml").read_text()) == result["config"]

    data = Data(fa_runner.data.digits())
    rows = data.split(0, torch.device("cpu")).test.rows
    bunch, saved = load_digits(), read_checkpoint(result)
    images = torch.tensor(bunch.images[rows] / 16).float()[:, None]
    outputs = fa_runner.load_model(result["folder"])(
        images * saved["input_factor"] + saved["input_offset"]
    )
    accuracy = 100 * (outputs.argmax(1).numpy() == bunch.target[rows]).mean()
    assert accuracy == pytest.approx(result["test_accuracy"])


def test_without_validation_the_last_epoch_counts(fa_run):
    result = fa_run(*RUINED_AT_THE_END, "val_fraction=0").result
    assert (result["val_accuracy"], result["best_epoch"]) == (None, 6)
    assert result["test_loss"] == read_metrics(result)[-1]["test/loss"]


def test_fa_and_dfa_align_without_becoming_backprop(fa_run):
    for result in fa_run("-m", "mode=FA,DFA", "epochs=8", "model.hidden=[200,200]").results:
        for layer in ("fc1", "fc2"):
            assert 80 < result["initial_angles"][layer]["gradient"] < 100
            assert 5 < result["angles"][layer]["gradient"] < 75
        assert result["test_accuracy"] > 90


@pytest.mark.zoo
def test_one_seed_gives_every_rule_the_same_weights_split_and_order(fa_run, monkeypatch):
    from fa_runner.training.step import Step

    seen, step = {}, Step.__call__

    def recording(own, batch):
        start = own.parts.model.fc1.weight.clone()
        seen.setdefault(own.parts.rule.name, [start]).append(batch.inputs)
        return step(own, batch)

    monkeypatch.setattr(Step, "__call__", recording)
    outcome = fa_run(
        "-m", "mode=glob(*)", "dataset.crop=1", "epochs=2", "batch_size=500", "model.hidden=[10]"
    )
    assert sorted(seen) == ALL_MODES
    assert {result["mode"] for result in outcome.results} == {*ALL_MODES, "untrained"}
    assert [len(inputs) for inputs in seen["BP"][1:]] == [500, 500, 294] * 2
    assert not torch.equal(seen["BP"][1], seen["BP"][4])
    for inputs in seen.values():
        assert_same(inputs, seen["BP"], 0)


def test_a_job_gives_the_same_result_alone_and_in_a_sweep(fa_run):
    shared = (SMALL, "model.dropout=0.2", "preconditioner=kfac")
    swept = fa_run("-m", "mode=brSF,noisyDFA", "seed=0,1", *shared).results[-1]
    alone = fa_run("mode=noisyDFA", "seed=1", *shared)
    assert alone.result["folder"].name == swept["folder"].name
    assert_same(alone.weights, read_checkpoint(swept)["model"], 0)


def test_angles_do_not_change_a_run(fa_run):
    shared = ("mode=noisyDFA", "model=cnn", "model.hidden=[16]", "model.dropout=0.2")
    assert_same(
        fa_run(*shared, "alignment.every=2").weights,
        fa_run(*shared, "alignment.every=0").weights,
        0,
    )


def test_an_epochs_line_has_only_an_angle_that_was_measured_in_it(fa_run):
    out = fa_run("model.hidden=[8]", "epochs=4", "batch_size=700", "alignment.every=3").out
    lines = [line for line in out.splitlines() if line.startswith("epoch ")]
    assert {line.split()[1]: "angle" in line for line in lines} == {
        "1/4": False,
        "2/4": True,
        "4/4": True,
    }


def test_the_configured_noise_reaches_the_photonic_run(fa_run, monkeypatch):
    from fa_runner.rules.feedback import Feedback

    noise, send = [], Feedback.send

    def measuring(feedback, error, *projection):
        signal = send(feedback, error, *projection)
        noise.append(((signal - error @ feedback.matrix) / error.abs().max()).flatten())
        return signal

    monkeypatch.setattr(Feedback, "send", measuring)
    assert fa_run("experiment=photonic_mnist", "dataset=digits").result["mode"] == "noisyDFA"
    drawn = torch.cat(noise)
    assert (float(drawn.mean()), float(drawn.std())) == pytest.approx((0.03, 0.618), abs=0.002)


TINY = {
    "mlp": [SMALL],
    "small_mlp": [SMALL],
    "cnn": ["model.channels=[4,4]", "model.hidden=[8]"],
    "topology": ["model.spec=CONV_4_3_1_1_FC_8_FC_3"],
    "hebb_cnn": ["model.width=3"],
    "lenet": [],
    "small_cnn": [],
    "wide_cnn": ["model.channels=[4,4]", "model.hidden=[8]"],
    "resnet20": ["model.width=3"],
    "resnet56": ["model.width=3", "model.depth=8"],
    "vit": ["model.width=8", "model.depth=1"],
    "gru": ["model.width=4"],
    "transformer": ["model.width=4", "model.depth=1"],
    "resnet32": ["model.width=3", "model.depth=8"],
    "resmlp": ["model.width=8", "model.depth=4"],
    "lstm": ["model.width=8", "model.peepholes=true"],
    "torchvision": [
        "model.arch=mobilenet_v2",
        "+model.width_mult=0.1",
        "+model.inverted_residual_setting=[[2,80,2,2]]",
    ],
}


@pytest.fixture
def pictures(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (24, 16, 16), dtype=np.uint8)
    np.savez(tmp_path / "pictures.npz", x=images, y=np.arange(24) % 3)
    return ("dataset=npz", f"dataset.path={tmp_path / 'pictures.npz'}", "batch_size=8")


# `make test` gives these two rules, and the zoo all.
SIMILAR = ("topology", "lenet", "small_cnn", "wide_cnn", "hebb_cnn", "resnet20", "resnet56")
SIMILAR += ("resnet32", "resmlp", "small_mlp", "lstm", "gru", "vit", "torchvision")
SIMILAR += ("cnn", "transformer")
NAMED = ("custom", "hf", "timm")  # which need a name, and have tests of their own


@pytest.mark.parametrize(
    ("model", "modes"),
    [
        *((name, MODES) for name in options("model") if name not in (*NAMED, *SIMILAR)),
        *((name, ["DFA", "local"]) for name in SIMILAR),
        *in_zoo(*((name, MODES) for name in SIMILAR)),
    ],
)
def test_every_rule_trains_every_model(fa_run, pictures, model, modes):
    if model in ("hebb_cnn", "resnet20") and "EP" in modes:
        refusal = fa_run.error("mode=EP", f"model={model}", *TINY[model], *pictures, "dry_run=true")
        assert "do not come to rest" in refusal
        modes = [mode for mode in modes if mode != "EP"]
    sweep = ("-m", f"mode={','.join(modes)}", f"model={model}")
    results = fa_run(*sweep, *TINY[model], *pictures).results
    assert [result["status"] for result in results] == ["finished"] * len(modes)
    for result in results:
        backprop = [wire for wire in result["wiring"] if "backprop" in wire["signal"]]
        if result["mode"] != "AugLocal":  # which has backprop inside any residual block
            assert bool(backprop) == (result["mode"] in ("BP", *ENERGIES, "DTP"))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_users_model_may_call_view(fa_run, tmp_path, channels):
    images = np.random.default_rng(0).integers(0, 256, (24, 8, 8, channels), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", x=images, y=np.arange(24) % 3)
    data = ("dataset=npz", f"dataset.path={tmp_path / 'images.npz'}")
    model = ("--config-dir", USER_CONF, "model=custom", "model._target_=user_code.Viewing")
    results = fa_run("-m", "mode=BP,FA,DFA", *data, *model).results
    assert [result["status"] for result in results] == ["finished"] * 3


@pytest.mark.parametrize(("width", "channels_last"), [(8, False), (16, True)])
def test_narrow_strided_shortcuts_stay_out_of_channels_last(width, channels_last):
    settings = settings_for("model=resnet20", "model.depth=8", f"model.width={width}")
    model = build_model(settings, {"input_shape": (3, 16, 16), "outputs": 3})
    seen = []
    model.block2.skip[0].register_forward_hook(lambda module, args, output: seen.append(output))
    model(torch.randn(2, 16, 16, 3).permute(0, 3, 1, 2))
    assert seen[0].is_contiguous(memory_format=torch.channels_last) == channels_last


@pytest.mark.parametrize("model", ["cnn", "lstm", *in_zoo("resnet20")])
def test_kfac_trains_at_its_defaults(fa_run, model):
    smaller = {"cnn": "model.hidden=[64]", "resnet20": "model.width=8", "lstm": "model.width=32"}
    outcome = fa_run("preconditioner=kfac", f"model={model}", smaller[model], "epochs=6")
    assert outcome.result["test_accuracy"] > 50
    assert "⊗" in outcome.out
    assert all(wire["kfac"] for wire in outcome.result["wiring"])
    assert all(angles["preconditioned"] > 0 for angles in outcome.result["angles"].values())


def test_every_optimizer_and_loss_trains_and_differs(fa_run):
    sweep = ("-m", SMALL, "model.activation=relu")
    results = fa_run(*sweep, "optimizer=glob(*)", "mode=KP", "epochs=10", "batch_size=32").results
    results += fa_run(*sweep, "loss=bce,mse", "epochs=4", "lr=0.01").results
    assert len({result["test_loss"] for result in results}) == len(options("optimizer")) + 2
    assert min(result["test_accuracy"] for result in results) > 50  # chance is 10


@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]),
        ("multistep", [1, 1, 0.1, 0.01]),
        ("stepwise", [1, 0.95, 0.95**2, 0.95**3]),
    ],
)
def test_schedules(fa_run, scheduler, factors):
    result = fa_run(
        f"scheduler={scheduler}", "lr=0.01", "epochs=4", "batch_size=9999", SMALL
    ).result
    rates = [record["lr"] for record in read_metrics(result) if "lr" in record]
    assert rates == pytest.approx([0.01 * factor for factor in factors])


def test_regression_has_a_loss_and_no_accuracy(fa_run):
    outcome = fa_run(
        "dataset=synth_regression",
        "mode=DFA",
        "model.activation=tanh",
        "epochs=5",
        "lr=0.01",
        SMALL,
    )
    assert outcome.result["test_accuracy"] is None
    assert outcome.result["test_loss"] < 0.25  # the targets' own variance is about 0.45
    assert "test loss" in (outcome.folder / "comparison.md").read_text(encoding="utf-8")


def test_zero_initialisation_and_frozen_convolutions(fa_run):
    shared = ("model=topology", "model.spec=CONV_4_3_1_1_FC_16_FC_10", "model.freeze_conv=true")
    first = fa_run(*shared, "model.zero_init=true", "mode=DFA", "epochs=2", "lr=0.01")
    second = fa_run(*shared, "model.zero_init=true", "mode=BP")
    assert torch.equal(first.weights["conv1.weight"], second.weights["conv1.weight"])
    assert first.weights["fc2.weight"].any()
    assert not second.weights["fc2.weight"].any()  # backprop cannot leave zero
    assert first.result["wiring"][0]["signal"] == "frozen"


def test_a_last_batch_of_one_joins_its_neighbour_under_batch_norm(fa_run):
    assert fa_run("model.norm=batch", "batch_size=431", SMALL).result["status"] == "finished"


def test_the_example_rule_from_the_docs(fa_run):
    shared = ("--config-dir", EXAMPLE_CONF, SMALL)
    dfa = fa_run(*shared, "mode=DFA").weights
    assert_same(fa_run(*shared, "mode=clippeddfa", "mode.limit=1").weights, dfa, 0)
    clipped = fa_run(*shared, "mode=clippedDFA")
    assert "ClippedDFA at tap act1" in clipped.out
    assert not torch.allclose(clipped.weights["fc1.weight"], dfa["fc1.weight"])


def test_a_users_data_set_and_model_by_target(fa_run):
    shared = ("--config-dir", USER_CONF, "lr=0.03", "epochs=10", "batch_size=32")
    own_files = fa_run(*shared, "dataset=blobs", "model=troubled", "dataset.workers=1")
    typed = (
        "dataset._target_=user_code.blobs",
        "+dataset.samples=300",
        "model._target_=user_code.Troubled",
    )
    assert own_files.result["test_accuracy"] > 90
    assert fa_run(*shared, "dataset=custom", "model=custom", *typed).result["test_accuracy"] > 90


def test_a_second_rule_with_noise_of_its_own_takes_the_other_limits(fa_run):
    outcome = fa_run("mode=FA", "mode.layers={fc1:noisyDFA}", "mode.feedback_bits=1", SMALL)
    assert len(read_checkpoint(outcome.result)["rule"]["act1/matrix"].unique()) == 2


def test_kolen_pollack_has_no_decay_only_if_that_was_typed(fa_run):
    shared = ("mode=FA", "mode.layers={fc2:KP}", SMALL)
    assert "Set optimizer.weight_decay" in fa_run.error(*shared)
    assert "weight_decay is 0" not in fa_run(*shared, "optimizer=adamw").out
    typed = fa_run("mode=KP", "optimizer.weight_decay=0", SMALL)
    assert (typed.status, "weight_decay is 0" in typed.out) == (0, True)


def test_rule_options_reach_the_run(fa_run):
    outcome = fa_run("mode=FA", "mode.layers={fc1:DRTP,fc3:BP}", "mode.feedback_bits=1", SMALL)
    signals = [wire["signal"] for wire in outcome.result["wiring"]]
    assert signals == ["DRTP at tap act1", "backprop from fc3", "true gradient"]
    assert len(read_checkpoint(outcome.result)["rule"]["act1/matrix"].unique()) == 2
    assert json.loads((outcome.result["folder"] / "result.json").read_text())["mode"] == "FA"


def test_a_sweep_on_a_terminal_has_one_bar_and_keeps_long_names_whole(fa_run, monkeypatch):
    from fa_runner.jobs.display import Display

    assert "(runs 3–4 of 4)" in fa_run("-m", "mode=BP,DFA", "seed=0,1", "stack=2", SMALL).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    name = "encoder.layers.11.attention.output.dense_projection.weight"
    Display().wiring([{"layer": name, "kind": "linear", "signal": f"DFA at tap {name}"}])
    monkeypatch.setenv("COLUMNS", "100")
    printed = fa_run("-m", "seed=0,1", SMALL).out
    assert printed.count(name) == 2
    assert re.search(r"run 2 of 2 .* \d:\d\d:\d\d left", printed)
    assert printed.count("\x1b[?25l") == 1  # each bar hides the cursor
