import copy

import torch
from nets import assert_same

from fa_runner.training.muon import Muon


def test_muon_steps_as_pytorchs_muon_and_adamw_do():
    shapes = [(12, 30), (30, 12), (8, 3, 2, 2), (5, 8), (5,)]
    start = [torch.randn(shape) for shape in shapes]
    ours = [tensor.clone().requires_grad_() for tensor in start]
    theirs = [(t.flatten(1) if t.ndim > 2 else t).requires_grad_() for t in copy.deepcopy(start)]
    settings = {"lr": 0.02, "weight_decay": 0.1}
    groups = [{"params": ours[:3], "orthogonalize": True}, {"params": ours[3:]}]
    optimizers = [
        Muon(groups, **settings),
        torch.optim.Muon(theirs[:3], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[3:], **settings),
    ]
    for _ in range(4):
        for mine, peer in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            peer.grad = mine.grad.reshape(peer.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, mine, peer in zip(start[:3], ours, theirs, strict=False):
        change, expected = mine - first, peer.view_as(first) - first
        assert (change - expected).norm() < 0.03 * expected.norm()  # PyTorch iterates in bf16
    assert_same(dict(enumerate(ours[3:])), dict(enumerate(theirs[3:])), 1e-6)


def test_conv_only_leaves_linear_layers_to_adamw():
    start = [torch.randn(8, 3, 2, 2), torch.randn(5, 8)]
    gradients = [torch.randn_like(tensor) for tensor in start]

    def stepped(kind, **options):
        weights = [tensor.clone().requires_grad_() for tensor in start]
        optimizer = kind([{"params": weights, "orthogonalize": True}], lr=0.1, **options)
        for power in (1, 2):
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient**power
            optimizer.step()
        return weights

    adam = {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0}
    conv, linear = stepped(Muon, conv_only=True, **adam)
    assert_same(conv, stepped(Muon)[0], 0)
    assert_same(linear, stepped(torch.optim.AdamW, **adam)[1], 1e-6)
