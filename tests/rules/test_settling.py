"""PC's states converge at its default rate, and EP's come to rest or it stops."""

import pytest
import torch
from commands import read_metrics
from nets import assert_same, gradients
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import models


def steep_linear_net(gains):
    """Blocks that multiply the length of any vector by these gains."""
    layers = [nn.Linear(5, 5, bias=False) for _ in gains]
    for layer, gain in zip(layers, gains, strict=True):
        nn.init.orthogonal_(layer.weight, gain)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("gains", [(1, 8, 1), (1, 1, 30), (1, 5, 5), (1, 12, 0.5)])
def test_pc_reaches_the_least_energy_where_its_largest_rate_diverges(gains):
    """With linear blocks that is the loss over a factor, which grows with their gains."""
    model, (x, y) = steep_linear_net(gains), torch.randn(2, 7, 5).double()
    spread = 1 + (gains[2] ** 2 + (gains[2] * gains[1]) ** 2) * 2 / 5  # the loss's curvature
    least = F.mse_loss(model(x), y).item() / spread
    energies = {}
    for rate in (0.1, "auto"):
        rule = fa_runner.attach(model, "PC", example=x, taps=["0", "1"], steps=400, rate=rate)
        _, loss = rule.backward(F.mse_loss, x, y)
        energies[rate] = float(rule.logged["energy"])
        rule.remove()
    assert not energies[0.1] < loss
    assert least * (1 - 1e-6) <= energies["auto"] < least + 0.01 * loss


def test_pc_keeps_its_largest_rate_where_the_energy_is_flat():
    model, (x, y) = steep_linear_net((1, 0.5, 1.5)), torch.randn(2, 7, 5).double()
    found = []
    for rate in (0.1, "auto"):
        rule = fa_runner.attach(model, "PC", example=x, taps=["0", "1"], rate=rate)
        found.append(gradients(model, rule, x, y, F.mse_loss))
        rule.remove()
    assert_same(*found)


def test_pcs_energy_falls_behind_a_norm_with_a_tiny_input():
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.LayerNorm(9), nn.Linear(9, 4))
    x, y = torch.randn(16, 6), torch.arange(16) % 4
    for parameter in model[0].parameters():
        parameter.data *= 0.01
    rule = fa_runner.attach(model, "PC", example=x, taps=["1"])
    _, loss = rule.backward(F.cross_entropy, x, y)
    assert rule.logged["energy"] < 0.5 * loss


def test_ep_stops_where_its_states_do_not_rest(fa_run):
    x, y = torch.randn(8, 3, 16, 16), torch.randint(10, (8,))
    rule = fa_runner.attach(models.resnet((3, 16, 16), 10, depth=20), "EP", example=x, nudge=0.02)
    with pytest.raises(fa_runner.SetupError, match="do not come to rest"):
        fa_runner.alignment(rule, F.cross_entropy, x, y)
    deep = ("model.width=16", "model.depth=10", "model.activation=relu", "mode.nudge=0.5")
    assert "EP's states do not come to rest" in fa_run.error("-m", "mode=BP,EP", *deep)


def test_ep_rests_on_a_conv_net_with_batch_norm():
    model = models.cnn((3, 16, 16), 10, channels=[16, 32], hidden=[50])
    x, y = torch.randn(16, 3, 16, 16), torch.randint(10, (16,))
    angles = fa_runner.alignment(fa_runner.attach(model, "EP", example=x), F.cross_entropy, x, y)
    assert max(found["gradient"] for found in angles.values()) < 5


def test_ep_stops_in_a_users_loop_once_its_states_no_longer_rest():
    model = models.mlp((6,), 4, hidden=[16, 16, 16])
    x, y = torch.randn(16, 6), torch.arange(16) % 4
    rule = fa_runner.attach(model, "EP", example=x, nudge=0.01)
    rule.backward(F.cross_entropy, x, y)
    for layer in (model.fc2, model.fc3):
        layer.weight.data *= 30
    with pytest.raises(fa_runner.SetupError, match="do not come to rest"):
        for _ in range(50):
            rule.backward(F.cross_entropy, x, y)


@pytest.mark.parametrize("stack", [1, 2])
def test_and_in_fa_run_it_stops_that_run_alone(fa_run, stack):
    words = ("model.hidden=[16,16,16]", "model.activation=relu", "mode.nudge=0.02", "epochs=2")
    outcome = fa_run("-m", "mode=EP", *words, "lr=1e-3,0.3", f"stack={stack}")
    slow, fast = sorted(outcome.results, key=lambda result: result["lr"])
    assert (slow["status"], fast["status"]) == ("finished", "failed")
    assert "do not come to rest" in fast["error"]
    assert 0 < max(record.get("rule/unrest", 0) for record in read_metrics(slow)) < 0.1


@pytest.mark.parametrize("gain", [1, 30])
def test_eps_nudge_suits_the_gain_of_the_blocks(gain):
    model = models.mlp((6,), 4, hidden=[32, 32, 32]).double()
    model.fc3.weight.data *= gain
    model.fc4.weight.data *= gain
    x, y = torch.randn(64, 6).double(), torch.arange(64) % 4
    angles = fa_runner.alignment(fa_runner.attach(model, "EP", example=x), F.cross_entropy, x, y)
    assert max(found["gradient"] for found in angles.values()) < 3
