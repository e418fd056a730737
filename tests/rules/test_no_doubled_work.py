"""A rule computes each of its products once."""

import pytest
import torch
from loops import loop_on
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import fa_runner
from fa_runner.graph.blocks import Cutter, Piece


def gradients_and_flops(model, x, rule):
    model.zero_grad()
    with FlopCounterMode(display=False) as counter:
        rule.backward(F.cross_entropy, x, torch.arange(len(x)))
    return [weight.grad for weight in model.parameters()], counter.get_total_flops()


WINDOWS = [
    ("Conv", {"kernel_size": 3, "padding": "same"}),
    ("Conv", {"kernel_size": 2, "padding": "same", "dilation": 3}),
    ("Conv", {"kernel_size": 3, "padding": "valid", "stride": 2}),
    ("Conv", {"kernel_size": 2, "padding": "same", "padding_mode": "reflect"}),
    ("Conv", {"kernel_size": 3, "padding": 1, "padding_mode": "circular", "groups": 2}),
    ("Conv", {"kernel_size": 3, "padding": 2, "padding_mode": "replicate", "stride": 2}),
    ("ConvTranspose", {"kernel_size": 3, "stride": 2, "padding": 1, "output_padding": 1}),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("kind", "window"), WINDOWS)
def test_fa_with_the_weights_as_feedback_is_backprop_at_its_cost(rank, kind, window):
    x = torch.randn(3, 2, *(5, 6, 4)[:rank])
    conv = getattr(nn, f"{kind}{rank}d")
    model = nn.Sequential(conv(2, 4, 1), nn.Tanh(), conv(4, 2, **window), nn.Flatten())
    model.append(nn.Linear(model(x).shape[1], 3))
    rule = fa_runner.attach(model, "FA", example=x)
    for name, matrix in rule.feedback.items():
        matrix.copy_(model.get_submodule(name).weight.detach())
    gradients, flops = gradients_and_flops(model, x, rule)
    rule.remove()
    expected, backprops = gradients_and_flops(model, x, rule)
    torch.testing.assert_close(gradients, expected)
    assert flops == backprops


@pytest.mark.parametrize("mode", ["DFA", "sDFA", "noisyDFA", "DKP"])
def test_a_rule_at_the_features_multiplies_by_the_output_layer_as_often_as_backprop(mode):
    x = torch.randn(3, 4)
    hidden = [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh()]
    model = nn.Sequential(*hidden, nn.Linear(4, 1000))
    rule = fa_runner.attach(model, mode, example=x, error_at="features", inner="FA")
    gradients, flops = gradients_and_flops(model, x, rule)
    rule.remove()
    expected, backprops = gradients_and_flops(model, x, rule)
    torch.testing.assert_close(gradients[2:], expected[2:])
    assert flops < 1.01 * backprops


@pytest.mark.parametrize(
    ("choice", "cuts"),
    [
        ("mode=PC model=resmlp model.depth=3", 0),
        ("mode=DTP model=transformer model.depth=1 model.dropout=0", 0),
        ("mode=EP model.hidden=[8,8] mode.weight_noise=0.1", 0),
        ("mode=PC model.hidden=[8,8] model.dropout=0.2", 3),
        ("mode=ePC model.hidden=[8,8] model.norm=batch", 3),
    ],
)
def test_fa_run_cuts_a_model_of_ours_once_unless_a_batch_leaves_a_trace(choice, cuts, monkeypatch):
    def weights_and_cuts():
        loop = loop_on(torch.device("cpu"), *choice.split(), "batch_size=8")
        first, *later = list(loop.batches.of_epoch(0))[:4]
        loop.step(first)
        made = []
        cut = Cutter.cut
        with monkeypatch.context() as patch:
            patch.setattr(Cutter, "cut", lambda *args: made.append(1) or cut(*args))
            for batch in later:
                loop.step(batch)
        return loop.parts.model.state_dict(), len(made)

    weights, made = weights_and_cuts()
    monkeypatch.setattr(Piece, "serves_any_batch", False)
    expected, made_anew = weights_and_cuts()
    assert (made, made_anew) == (cuts, 3)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
