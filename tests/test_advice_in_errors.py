"""Each test meets an error, does what its message says, and sees that work."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import fa_runner
from fa_runner import SetupError, alignment, attach
from fa_runner.jobs.preflight import _explained
from fa_runner.notebook.advice import reworded

X = torch.linspace(-1, 1, 30).view(5, 6)
Y = torch.tensor([0, 1, 2, 1, 0])
INDICES = torch.arange(5)


def net(outputs=3):
    return nn.Sequential(
        nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs)
    )


def saying(words, kind=Exception):
    return pytest.raises(kind, match=re.escape(words))


def test_f3_names_the_call_that_lacks_the_indices():
    rule = attach(net(), "F3", example=X)
    with saying("Call rule.backward(loss_fn, x, y, indices=...)"):
        rule.backward(cross_entropy, X, Y)
    with saying("Call alignment(rule, loss_fn, x, y, indices=...)"):
        alignment(rule, cross_entropy, X, Y)
    rule.set_targets(Y)
    with saying("Call rule.set_targets(y, indices=...)"):
        rule.model(X)
    rule.backward(cross_entropy, X, Y, indices=INDICES)
    assert alignment(rule, cross_entropy, X, Y, indices=INDICES)
    rule.set_targets(Y, indices=INDICES)
    cross_entropy(rule.model(X), Y).backward()


def test_f3_names_the_argument_of_lightnings_callback():
    pytest.importorskip("lightning")
    rule = attach(net(), "F3", example=X)
    trainer = SimpleNamespace(precision_plugin=None, accumulate_grad_batches=1)

    def step(**options):
        callback = fa_runner.LightningCallback(rule, targets=lambda batch: batch[1], **options)
        callback.on_train_batch_start(trainer, None, (X, Y, INDICES), 0)
        cross_entropy(rule.model(X), Y).backward()

    with saying("LightningCallback a function of the batch, as in indices=lambda batch: batch[2]"):
        step()
    step(indices=lambda batch: batch[2])


def crossing(gradient):
    class Crossing(fa_runner.PassRule):
        needs_blocks = True

        def train(self, network, x, y):
            first, second, last = network.blocks
            self.found = gradient(second, first(x)).detach()
            output = last(second(first(x)))
            return output, cross_entropy(output, y)

    attach(net(), Crossing, example=X, inner="BP").backward(cross_entropy, X, Y)


@pytest.mark.parametrize("between", [lambda h: h, lambda h: 2 * h])
def test_a_gradient_across_blocks_points_to_pull_back(between):
    with saying("block.pull_back(inputs, vector)"):
        crossing(lambda block, h: torch.autograd.grad(block(between(h)).sum(), h)[0])
    crossing(lambda block, h: block.pull_back(between(h), torch.ones(5, 8)))


LOADER = DataLoader(TensorDataset(X, Y), 5)
ARRAY = X.double().numpy()
EXAMPLES = {
    "a NumPy array": (ARRAY, "torch.tensor(example).float()"),
    "a list": (X.tolist(), "torch.tensor(example).float()"),
    "a DataFrame": (pd.DataFrame(ARRAY), "torch.tensor(example.to_numpy()).float()"),
    "a DataLoader": (LOADER, "next(iter(loader))[0]"),
    "not its shape": ((5, 6), "torch.randn(example)"),
    "a batch with its targets": ([X, Y], "example[0]"),
    "torch.float64": (X.double(), ".to(torch.float32)"),
    "torch.int64": (X.long(), ".to(torch.float32)"),
}


@pytest.mark.parametrize("cause", EXAMPLES)
def test_an_unusable_example_is_named_with_code_that_mends_it(cause):
    example, code = EXAMPLES[cause]
    model = net()
    with saying(code, SetupError) as raised:
        attach(model, "DFA", example=example)
    assert cause in str(raised.value) and "fails on an example" in str(raised.value)
    names = {"torch": torch, "example": example, "loader": LOADER}
    attach(model, "DFA", example=eval(f"example{code}" if code[0] == "." else code, names))


def test_an_example_with_another_device_or_other_keys():
    with saying("is on meta, and the weights are on cpu. Move it with .to('cpu')"):
        attach(net(), "DFA", example=X.to("meta"))
    with saying("Sequential.forward takes (input). Give a dict with those keys alone"):
        attach(net(), "DFA", example={"input": X, "labels": Y})
    attach(net(), "DFA", example={"input": X})


@pytest.mark.parametrize("mode", ["DFA", "PC", "FF"])
def test_numpy_inputs_are_named_and_numpy_targets_work(mode):
    rule = attach(net(), mode, example=X)
    for call in (
        lambda x: rule.backward(cross_entropy, x, Y.numpy()),
        lambda x: alignment(rule, cross_entropy, x, Y.numpy()),
        rule.predict,
    ):
        with pytest.raises(SetupError, match=r"x is a NumPy array.*torch.tensor\(x\).float\(\)"):
            call(ARRAY)
        call(torch.tensor(ARRAY).float())


def test_a_model_that_takes_arrays_keeps_its_own_errors():
    class Converting(nn.Sequential):
        def forward(self, x):
            return super().forward(torch.tensor(x).float())

    rule = attach(Converting(*net()), "DFA", example=ARRAY)
    rule.backward(cross_entropy, ARRAY, Y)
    with saying("cannot be multiplied", RuntimeError):
        rule.backward(cross_entropy, ARRAY[:, :4], Y)


def test_the_other_arguments_of_backward():
    rule = attach(net(), "DFA", example=X)
    series = pd.Series(Y.numpy(), index=range(7, 12))
    for arguments, words in [
        ((cross_entropy, X.double(), Y), "Convert it with .to(torch.float32)"),
        ((cross_entropy, X, series), "Give y.to_numpy()"),
        ((cross_entropy, X, np.array(list("abcba"))), "classes that are numbered from 0"),
        ((X, Y, cross_entropy), "as in rule.backward(loss_fn, x, y)"),
        ((nn.CrossEntropyLoss, X, Y), "as in CrossEntropyLoss()"),
        ((torch.tensor(1.0), X, Y), "loss_fn is a Tensor"),
        ((nn.CrossEntropyLoss(reduction="none"), X, Y), "has to give one number"),
    ]:
        with saying(words):
            rule.backward(*arguments)
    rule.backward(nn.CrossEntropyLoss(), X, series.to_numpy().copy())


def test_attach_needs_a_built_model():
    with saying("this is a function. Build the model", SetupError):
        attach(net, "DFA", example=X)


@pytest.mark.parametrize(
    ("outputs", "mode", "options", "words", "instead"),
    [
        (1, "predsim", {}, "or use local", ("local", {})),
        (3, "predsim", {"fixed_head": True}, "or use local", ("local", {"fixed_head": True})),
        (3, "FF", {"label": "first_inputs"}, "Leave the option label out", ("FF", {})),
        (3, "DFA", {"layers": {"0": "PC"}}, "such as FA", ("DFA", {"layers": {"0": "FA"}})),
        (3, "PC", {"layers": {"0": "DFA"}}, "Take DFA out of layers", ("PC", {})),
        (3, "DFA", {"inner": "DRTP"}, "such as FA", ("DFA", {"inner": "FA"})),
        (
            3,
            "FA",
            {"layers": {"2": "DFA"}, "taps": ["1"]},
            "such as DFA",
            ("DFA", {"taps": ["1", "3"]}),
        ),
    ],
)
def test_a_refused_rule_offers_one_that_attaches(outputs, mode, options, words, instead):
    model = net(outputs)
    with saying(words, SetupError):
        attach(model, mode, example=X, **options)
    attach(model, instead[0], example=X, **instead[1])


def test_a_rule_that_needs_classes_says_how_to_give_them():
    rule = attach(net(), "FF", example=X)
    with saying("y.long()", SetupError):
        rule.backward(cross_entropy, X, Y.float())
    rule.backward(cross_entropy, X, Y.float().long())


def test_a_job_gets_the_advice_in_its_own_terms():
    with saying("with mode.taps=[...]", SetupError) as raised, _explained("mode=DFA"):
        raise SetupError("Choose other taps with taps=[...].")
    assert "settings={'mode.taps': [...]}" in reworded(str(raised.value))
    with saying("block.pull_back(inputs, vector)", SetupError), _explained("mode=Crossing"):
        crossing(lambda block, h: torch.autograd.grad(block(h).sum(), h)[0])


def test_indices_that_were_set_with_an_array_of_targets_reach_the_pass():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    x, y = torch.randn(6, 4), np.arange(6) % 3
    rule = fa_runner.attach(model, "F3", example=x)
    rule.set_targets(y, torch.arange(6))
    rule.backward(nn.CrossEntropyLoss(), x, y)
    assert model[0].weight.grad.any()


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, current):
        return (current > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Spiking(nn.Module):
    def forward(self, current):
        return Spike.apply(current)


def spiking_net():
    layers = nn.Linear(4, 5, bias=False), Spiking(), nn.Linear(5, 5), Spiking(), nn.Linear(5, 3)
    return nn.Sequential(*layers), torch.randn(6, 4), torch.arange(6) % 3


def test_fdfa_names_a_function_without_a_forward_derivative():
    model, x, y = spiking_net()
    rule = fa_runner.attach(model, "FDFA", example=x)
    with pytest.raises(fa_runner.SetupError, match="jvp, or use DFA"):
        rule.backward(cross_entropy, x, y)
    rule.remove()
    fa_runner.attach(model, "DFA", example=x).backward(cross_entropy, x, y)
    assert model[0].weight.grad.any()
