"""The default weights carry a signal through any depth, and shallow networks keep PyTorch's."""

import pytest
import torch
import yaml
from nets import assert_same

from fa_runner import models
from fa_runner.models.sequential import ACTIVATIONS


def spread_over_samples(model, *shape):
    return float(model(torch.randn(64, *shape)).detach().std(0).mean())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_deep_mlps_output_still_depends_on_its_input(activation, dropout):
    options = {"width": 128, "depth": 16, "activation": activation, "dropout": dropout}
    ours = spread_over_samples(models.mlp((20,), 10, **options), 20)
    assert 1e-3 < ours < 1
    if not dropout:
        assert (
            spread_over_samples(models.mlp((20,), 10, init="pytorch", **options), 20) < ours / 100
        )


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (models.cnn, {"channels": [16] * 3, "hidden": [32] * 6, "norm": "none"}),
        (models.topology, {"spec": "CONV_8_3_1_1" + "_FC_32" * 12 + "_FC_10"}),
        (models.lstm, {"depth": 8, "width": 32}),
        (models.gru, {"depth": 8, "width": 32}),
    ],
)
def test_so_does_that_of_other_deep_models(build, options):
    ours, pytorchs = (
        spread_over_samples(build((1, 8, 8), 10, init=init, **options), 1, 8, 8)
        for init in ("default", "pytorch")
    )
    assert ours > 0.01 > 3 * pytorchs


@pytest.mark.parametrize("options", [{"depth": 3}, {"depth": 9, "norm": "batch"}])
def test_a_shallow_or_batch_normalised_mlp_has_pytorchs_weights(options):
    built = []
    for init in ("default", "pytorch"):
        torch.manual_seed(0)
        built.append(models.mlp((5,), 3, width=4, init=init, **options).state_dict())
    assert_same(*built, 0)


@pytest.mark.parametrize(
    ("words", "norm"),
    [("", "post"), ("model.depth=3", "pre"), ("model.depth=3 model.norm=post", "post")],
)
def test_a_deep_transformer_has_its_norms_first(fa_run, words, norm):
    assert f"norm: {norm}" in fa_run("--cfg", "model=transformer", *words.split()).out


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_backprop_learns_in_a_deep_mlp_with_layer_norm(fa_run, activation):
    deep = ("model.width=32", "model.depth=12", "model.norm=layer", "epochs=8")
    outcome = fa_run("mode=BP", f"model.activation={activation}", *deep, "alignment.every=0")
    assert outcome.result["val_accuracy"] > 60


def test_the_first_and_the_last_layer_keep_pytorchs_small_weights():
    built = []
    for init in ("default", "pytorch"):
        torch.manual_seed(0)
        built.append(models.mlp((5,), 3, width=4, depth=4, init=init).state_dict())
    same = {key.partition(".")[0] for key, value in built[0].items() if value.equal(built[1][key])}
    assert same == {"fc1", "fc5"}


@pytest.mark.parametrize(
    ("words", "rate"),
    [
        ("mode=BP", 3e-3 * 100 / (25 * 8)),
        ("mode=DFA", 3e-3),
        ("mode=BP lr=3e-3", 3e-3),
        ("mode=BP model.init=pytorch", 3e-3),
        ("mode=BP model.norm=batch", 3e-3),
    ],
)
def test_backprops_default_rate_falls_with_depth(fa_run, words, rate):
    printed = fa_run("--cfg", "model.width=64", "model.depth=25", *words.split()).out
    assert yaml.safe_load(printed)["lr"] == pytest.approx(rate)


@pytest.mark.zoo
def test_backprop_learns_in_a_deep_and_wide_tanh_mlp(fa_run):
    deep = ("model.width=256", "model.depth=24", "epochs=4", "alignment.every=0")
    assert fa_run("mode=BP", *deep).result["val_accuracy"] > 85


def test_a_layer_that_widens_keeps_the_size_of_its_rows():
    model = models.mlp((5,), 3, hidden=[16, 64, 16, 16], activation="tanh")
    for layer in (model.fc2, model.fc3):
        assert float(layer.weight.detach().square().sum(1).mean()) == pytest.approx(1, abs=1e-4)
