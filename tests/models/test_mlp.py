import math

import torch

from fa_runner import models


def test_biases_dropout_and_initial_weights():
    options = {"bias": False, "input_dropout": False, "init": "he_uniform", "zero_output": True}
    model = models.mlp((50,), 3, hidden=[40], dropout=0.1, **options)
    assert [name for name, _ in model.named_children()] == ["fc1", "act1", "drop2", "fc2"]
    assert list(model.state_dict()) == ["fc1.weight", "fc2.weight"]
    assert 0.99 < model.fc1.weight.abs().max() / math.sqrt(6 / 50) <= 1
    assert not model.fc2.weight.any()


def test_resmlp_is_its_equations():
    model, x = (
        models.resmlp((2, 50), 40, width=60, depth=5).double(),
        torch.randn(3, 2, 50).double(),
    )
    first, *middle, last = model.parameters()
    h = x.flatten(1) @ first.T / 100**0.5
    for weight in middle:
        h = h + h.relu() @ weight.T / (60 * 5) ** 0.5
    torch.testing.assert_close(model(x), h.relu() @ last.T / 60)
    assert len(middle) == 3
    assert all(0.95 < weight.std() < 1.05 for weight in model.parameters())
