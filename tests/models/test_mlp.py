import math

from fa_runner import models


def test_biases_dropout_and_initial_weights():
    options = {"bias": False, "input_dropout": False, "init": "he_uniform", "zero_output": True}
    model = models.mlp((50,), 3, hidden=[40], dropout=0.1, **options)
    assert [name for name, _ in model.named_children()] == ["fc1", "act1", "drop2", "fc2"]
    assert list(model.state_dict()) == ["fc1.weight", "fc2.weight"]
    assert 0.99 < model.fc1.weight.abs().max() / math.sqrt(6 / 50) <= 1
    assert not model.fc2.weight.any()
