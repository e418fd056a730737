import pytest
import torch
from nets import assert_same
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import models
from fa_runner.models.sequences import Block, GRUCell, Unrolled

TOKENS = torch.arange(18).view(3, 6) ** 2 % 7


def built(name, **options):
    build = getattr(models, name)
    return build((6,), 7, vocabulary=7, per_position=True, width=8, depth=2, **options).double()


every_model = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("transformer", {"norm": "pre"}),
        ("transformer", {"norm": "post"}),
        ("lstm", {}),
        ("gru", {}),
    ],
)


@every_model
@pytest.mark.parametrize("training", [True, False])
def test_no_position_sees_a_later_one(name, options, training):
    model = built(name, **options).train(training)
    fa_runner.attach(model, "DFA", example=TOKENS, inner="FA")
    with torch.set_grad_enabled(training):
        for position in range(6):
            changed = TOKENS.clone()
            changed[:, position] = (changed[:, position] + 1) % 7
            moved = (model(changed) != model(TOKENS)).any(2)
            assert moved.tolist() == [[at >= position for at in range(6)]] * 3


@every_model
def test_every_weight_is_reached_by_feedback(name, options):
    model = built(name, **options)
    rule = fa_runner.attach(model, "FA", example=TOKENS)

    def gradients():
        loss = F.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.flatten())
        return torch.autograd.grad(loss, list(model.parameters()))

    with rule.paused():
        true = gradients()
    assert not any(map(torch.allclose, gradients()[:-2], true))
    for layer, matrix in rule.feedback.items():
        matrix.copy_(model.get_submodule(layer).weight.detach())
    assert_same(gradients(), true, 1e-10)


def test_the_gru_is_pytorchs():
    ours, theirs, inputs = GRUCell(3, 4), nn.GRU(3, 4, batch_first=True), torch.randn(2, 5, 3)
    for layer, side in ((ours.from_input, "ih"), (ours.from_state, "hh")):
        layer.load_state_dict({k: getattr(theirs, f"{k}_{side}_l0") for k in ("weight", "bias")})
    assert_same(Unrolled(ours)(inputs), theirs(inputs)[0], 1e-6)


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_block_is_pytorchs_under_a_causal_mask(norm_first):
    ours, inputs = Block(8, 2, 0.0, norm_first), torch.randn(2, 5, 8)
    theirs = nn.TransformerEncoderLayer(8, 2, 32, 0.0, batch_first=True, norm_first=norm_first)
    attention, mlp = ours.attention.branch, ours.mlp.branch
    theirs.self_attn.in_proj_weight = attention.qkv.weight
    theirs.self_attn.in_proj_bias = attention.qkv.bias
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = attention.out, mlp.up, mlp.down
    assert_same(ours(inputs), theirs(inputs, torch.ones(5, 5).triu(1).bool()), 1e-5)
