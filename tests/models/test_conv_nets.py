import pytest
import torch
from nets import assert_same

import fa_runner
from fa_runner.models import small_cnn, wide_cnn


def test_the_small_net_has_its_authors_sizes():
    model = small_cnn((3, 32, 32), 10)
    shapes = [tuple(p.shape) for p in model.parameters() if p.ndim > 1]
    assert shapes == [(15, 3, 5, 5), (40, 15, 5, 5), (128, 5760), (10, 128)]


@pytest.mark.parametrize(("first_pool", "sides"), [(4, (8, 4)), (1, (32, 16))])
def test_the_wide_net_can_be_tapped_behind_its_pooling(first_pool, sides):
    model = wide_cnn((3, 32, 32), 10, channels=[2, 3], hidden=[5], first_pool=first_pool)
    x, y = torch.randn(6, 3, 32, 32), torch.arange(6)
    rule = fa_runner.attach(model, "DFA", example=x, tap_position="input")
    first = next(iter(rule.feedback.values()))
    assert first.shape == (10, 2, sides[0], sides[0])
    assert model.fc3.in_features == 3 * sides[1] ** 2

    logits, _ = rule.backward(torch.nn.functional.cross_entropy, x, y)
    rule.remove()
    error = (logits.detach().softmax(1) - torch.eye(10)[y]) / 6
    block = model.norm1(model.pool1(model.conv1(x).relu()))
    (expected,) = torch.autograd.grad(block, model.conv1.weight, torch.tensordot(error, first, 1))
    assert_same(model.conv1.weight.grad, expected, 1e-5)
