"""`weight_bits` and `weight_noise`, against a plain model that holds the limited weights."""

import copy

import pytest
import torch
from nets import MODES, assert_same, awake, batch, convnet, mlp
from torch.nn import functional as F

import fa_runner
from fa_runner.streams import stream


def limited(model, generator, bits=3, noise=0.1):
    twin = copy.deepcopy(model)
    for weight in (p.data for p in twin.parameters() if p.ndim > 1):
        largest, levels = weight.abs().max(), 2 ** (bits - 1) - 1
        drawn = torch.empty(weight.shape, dtype=weight.dtype).normal_(generator=generator)
        weight.copy_(largest * ((weight / largest * levels).round() / levels + noise * drawn))
    return twin


def trained(model, mode, x, y, weights=None, **options):
    rule = awake(fa_runner.attach(model, mode, example=x, **options))
    model.load_state_dict(weights or model.state_dict())
    output, _ = rule.backward(F.cross_entropy, x, y, range(len(y)))
    return output, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("mode", MODES)
def test_every_rule_gives_the_gradient_at_the_limited_weights_and_keeps_the_exact_ones(mode):
    model, (x, y) = convnet(), batch(2, 8, 8)
    before, twin = copy.deepcopy(model), limited(model, stream(0, "draw", "weights", 1))
    found = trained(model, mode, x, y, weight_bits=3, weight_noise=0.1)
    if mode == "AugLocal":  # whose heads are drawn from the exact weights
        expected = trained(copy.deepcopy(before), mode, x, y, twin.state_dict())
    else:
        expected = trained(twin, mode, x, y)
    assert_same(found, expected, 1e-8)
    assert_same(model.state_dict(), before.state_dict(), 0)


def test_each_step_has_new_noise_and_every_evaluation_the_same():
    model, (x, y) = mlp(), batch()
    expected = limited(model, stream(0, "weights"))(x)
    rule = fa_runner.attach(model, "BP", example=x, weight_bits=3, weight_noise=0.1)
    first, second = (rule.backward(F.cross_entropy, x, y)[0] for _ in range(2))
    assert not torch.allclose(first, second)
    assert_same([model(x), rule.predict(x)], [expected] * 2)
    assert fa_runner.alignment(rule, F.cross_entropy, x, y)["0"]["gradient"] == 0
    with pytest.raises(RuntimeError, match=r"call rule.backward"):
        F.cross_entropy(model(x), y).backward()


def test_softhebbs_own_update_goes_to_the_exact_weights():
    model, (x, y) = mlp(), batch()
    before, twin = model[0].weight.clone(), limited(model, None, noise=0)
    rounded = twin[0].weight.clone()
    for net, options in ((model, {"weight_bits": 3}), (twin, {})):
        rule = fa_runner.attach(net, "SoftHebb", example=x, **options)
        rule.set_epoch(0)
        rule.backward(F.cross_entropy, x, y)
    assert_same(model[0].weight - before, twin[0].weight - rounded)


def test_a_run_is_loaded_as_it_was_scored(fa_run):
    from sklearn.datasets import load_digits

    result = fa_run("mode=shallow", "mode.weight_bits=1", "model.hidden=[8]").result
    model = fa_runner.load_model(result["folder"])
    plain = torch.nn.Sequential(*copy.deepcopy(list(model)))
    for layer in (plain[1], plain[3]):
        vars(layer).pop("forward", None)
        layer.weight.data = layer.weight.sign() * layer.weight.abs().mean()
    x = torch.tensor(load_digits().images[:9, None]).float() / 8
    with torch.no_grad():
        assert_same(model(x), plain(x), 1e-5)


def test_a_rule_with_no_feedback_for_a_swept_limit_runs_once(fa_run):
    sweep = ("-m", "mode.noise_std=0.1,0.2", "model.hidden=[8]")
    outcome = fa_run(*sweep, "mode=BP,DFA,local")
    found = sorted((r["mode"], r["config"]["mode"]["noise_std"]) for r in outcome.results)
    assert found == [("BP", 0.1), ("DFA", 0.1), ("DFA", 0.2), ("local", 0)]
    assert "local has no feedback path that noise_std could limit. It runs without." in outcome.out
    assert "no feedback path" in fa_run.error(*sweep, "mode=local,predsim")
    search = ("-m", "mode.noise_std=interval(0.1,1)", "search.trials=2", "model.hidden=[8]")
    modes = sorted(result["mode"] for result in fa_run(*search, "mode=DFA,local").results)
    assert modes == ["DFA", "DFA", "local"]
