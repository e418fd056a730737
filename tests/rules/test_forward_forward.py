"""The example of a rule that owns its pass and its prediction."""

from pathlib import Path

import torch
from commands import read_checkpoint
from nets import assert_same, batch, mlp
from torch.nn import functional as F

import fa_runner

EXAMPLES = Path(__file__).parents[2] / "examples" / "conf"


def test_each_block_follows_its_own_goodness(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from forward_forward import ForwardForward

    model, (x, _) = mlp(), batch()
    y = torch.zeros(5).long()
    model[4].bias.data[1] = 99  # so that 1 is the wrong label that is drawn
    rule = fa_runner.attach(model, ForwardForward, example=x)
    rule.backward(F.cross_entropy, x, y)
    expected, goodness = [0, 0], []
    with torch.no_grad():
        for label, sign in ((0, -1), (1, 1)):
            a = torch.cat([torch.eye(4)[label] * x.amax(1, keepdim=True), x[:, 4:]], 1)
            goodness.append(0)
            for index, layer in enumerate((model[0], model[2])):
                h = layer(a).tanh()
                g = h.square().mean(1, keepdim=True)
                delta = sign * (sign * (g - 1)).sigmoid() * 2 * h / h.shape[1] * (1 - h**2) / 5
                expected[index], goodness[-1] = expected[index] + delta.T @ a, goodness[-1] + g
                a = h / g.sqrt()
        assert_same(rule.predict(x)[:, :2], torch.cat(goodness, 1), 1e-6)
    assert_same([model[0].weight.grad, model[2].weight.grad], expected, 1e-6)


def test_it_runs_through_fa_run_and_beats_its_frozen_control(fa_run):
    shared = ("--config-dir", str(EXAMPLES), "mode=FF", "model.hidden=[64,64]", "epochs=6")
    shared += ("model.activation=relu", "lr=0.01")
    trained, frozen = fa_run(*shared).result, fa_run(*shared, "lr_scale={fc1:0,fc2:0}").result
    assert trained["test_accuracy"] > 70 > 30 > frozen["test_accuracy"]
    assert trained["wiring"][0]["signal"] == "FF at tap act1"
    assert 0 < trained["angles"]["fc1"]["gradient"] < 180
    assert read_checkpoint(trained)["rule"]
