import math

import pytest
import torch
from commands import read_metrics
from nets import batch, convnet, copy_weights_to_feedback, gradients, mlp
from torch import nn
from torch.nn import functional as F

import fa_runner


def degrees(a, b):
    return pytest.approx(
        math.degrees(math.acos(F.cosine_similarity(a.flatten(), b.flatten(), 0).item()))
    )


def test_the_three_angles_of_fa():
    model, (x, y) = mlp(), batch()
    backprop = gradients(model, None, x, y)
    rule = fa_runner.attach(model, "FA", example=x)
    own, feedback = gradients(model, rule, x, y), rule.feedback["4"]
    with torch.no_grad():
        error, slope = model(x).softmax(1) - F.one_hot(y, 4), 1 - model[:4](x) ** 2
    assert fa_runner.alignment(rule, F.cross_entropy, x, y, projection=True)["2"] == {
        "gradient": degrees(own["2.weight"], backprop["2.weight"]),
        "delta": degrees(error @ feedback * slope, error @ model[4].weight * slope),
        "weight": degrees(model[2].weight, rule.feedback["2"]),
        "projection": pytest.approx(
            float((own["2.weight"] * backprop["2.weight"]).sum() / backprop["2.weight"].norm() ** 2)
        ),
    }


@pytest.mark.parametrize(("mode", "sign"), [("DFA", 1), ("DRTP", -1)])
def test_weight_angles_of_direct_rules(mode, sign):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x)
    angles, b = fa_runner.alignment(rule, F.cross_entropy, x, y), rule.feedback
    assert [layer["weight"] for layer in angles.values()] == [
        None,
        degrees(model[2].weight, b["3"].T @ b["1"]),
        degrees(model[4].weight, sign * b["3"]),
    ]


def test_a_conv_layer_has_no_direct_weight_angle():
    model, (x, y) = convnet(), batch(2, 8, 8)
    rule = fa_runner.attach(model, "DFA", example=x, tap_position="input")
    angles = fa_runner.alignment(rule, F.cross_entropy, x, y)
    assert [layer["weight"] is None for layer in angles.values()] == [True, True, False]


def test_both_passes_share_their_dropout_mask():
    model, (x, y) = mlp(nn.Dropout()), batch()
    rule = fa_runner.attach(model, "FA", example=x)
    copy_weights_to_feedback(model, rule)
    with torch.no_grad():
        angles = fa_runner.alignment(rule, F.cross_entropy, x, y)
    assert max(value for layer in angles.values() for value in layer.values()) < 1e-9


def test_a_zero_or_missing_gradient_has_no_angle():
    for mode in ("shallow", "FA"):
        model, (x, y) = mlp(), batch()
        rule = fa_runner.attach(model, mode, example=x, gain=0)
        angles = fa_runner.alignment(rule, F.cross_entropy, x, y)
        assert angles["0"] == {"gradient": None, "delta": None, "weight": None}
        assert model[0].weight.requires_grad == (mode == "FA")


def test_a_number_of_samples_changes_the_angles_alone_and_gets_its_own_run(fa_run):
    first = fa_run("mode=DFA", "batch_size=32")
    whole = first.result
    runs = fa_run("-m", "mode=DFA", "batch_size=32", "alignment.samples=8,32", into=first.folder)
    asked = {run["config"]["alignment"]["samples"]: run for run in runs.results}
    assert {key: run["angle_samples"] for key, run in asked.items()} == {None: 32, 8: 8, 32: 32}
    assert asked[8]["angles"] != asked[32]["angles"] == whole["angles"]
    for key in ("test_loss", "initial_loss"):
        assert asked[8][key] == whole[key]


def test_mezo_has_no_room_for_the_gradients_of_a_large_model(fa_run, monkeypatch):
    monkeypatch.setattr("fa_runner.training.angle_samples._LEAST_ROOM", 0)
    command = ("mode=MeZO", "model.hidden=[300,300]", "batch_size=4", "subset=20", "lr=1e-6")
    outcome = fa_run(*command)
    assert outcome.result["angles"] == {}
    assert "so there are none" in (outcome.folder / "comparison.md").read_text(encoding="utf-8")
    assert fa_run(*command, "alignment.samples=4").result["angles"]


def test_a_runs_projection_is_the_mean_of_its_measurements_and_tells_noise_from_bias(fa_run):
    words = ("model.hidden=[10]", "lr=1e-9", "epochs=3", "alignment.every=1", "batch_size=256")
    outcome = fa_run("-m", "mode=NP,DFA", *words)
    found = {}
    for result in outcome.results:
        each = [r["projection/fc1"] for r in read_metrics(result) if "projection/fc1" in r]
        assert len(each) > 10
        assert result["initial_angles"]["fc1"]["projection"] == each[0]
        found[result["mode"]] = result["angles"]["fc1"]["projection"]
        assert found[result["mode"]] == pytest.approx(sum(each) / len(each))
    assert 0.8 < found["NP"] < 1.2
    assert abs(found["DFA"]) < 0.5
    assert [float(row["projection"]) for row in outcome.table] == [found["DFA"], found["NP"]]
