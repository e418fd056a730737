"""Checkpointed backprop against the plain one."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import fa_runner
from fa_runner.errors import SetupError
from fa_runner.models.sequential import cnn, mlp
from fa_runner.models.vision import resnet, vit

SHAPE = (3, 8, 8)


class Restless(nn.Module):
    """It reads and changes all kinds of state."""

    def __init__(self):
        super().__init__()
        self.fc = nn.utils.spectral_norm(nn.Linear(8, 8))
        self.calls = 0
        self.gain = torch.ones(())  # which is no buffer

    def forward(self, earlier):
        self.calls += 1
        self.gain += 0.5
        scale = self.gain.sqrt() * random.random() / self.calls
        return torch.tanh(self.fc(sum(earlier)) * scale)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Restless() for _ in range(3))
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        earlier = [x.mean((1, 2))]
        for block in self.blocks:
            earlier.append(block(earlier))
        return self.out(earlier[-1])


class Plain(nn.Module):
    """Its `forward` calls every layer itself."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.second = nn.Conv2d(4, 4, 3, padding=1)
        self.third = nn.Linear(36, 8)
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        x = F.relu(self.norm(self.first(x)), inplace=True)
        x = F.max_pool2d(x + self.second(x), 2)
        x = F.dropout(self.third(x.flatten(1)).tanh(), 0.3, self.training)
        return F.log_softmax(self.out(x), 1)


def passed(model, x, **options):
    model = copy.deepcopy(model)
    fa_runner.attach(model, "BP", example=x, **options)
    torch.manual_seed(1)
    random.seed(1)
    # torch's count for it ignores a convolution's groups.
    uncounted = {torch.ops.aten.convolution_backward: lambda *_, **__: 0}
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        output = model(**x).logits if isinstance(x, dict) else model(x)
        output.square().mean().backward()
    results = [weight.grad for weight in model.parameters()]
    results += [*model.buffers(), torch.rand(1), random.random()]
    return results, counter.get_total_flops()


def assert_same_but_recomputed(model, x):
    plain, plain_flops = passed(model, x)
    again, flops = passed(model, x, checkpoint=True)
    torch.testing.assert_close(again, plain, rtol=0, atol=0)
    assert 1.1 * plain_flops < flops <= 2 * plain_flops


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp(SHAPE, 4, hidden=[16, 16], norm="batch", dropout=0.3),
        lambda: cnn(SHAPE, 4, channels=[4, 4], hidden=[8], dropout=0.3),
        lambda: resnet(SHAPE, 4, depth=8, width=4),
        lambda: vit(SHAPE, 4, width=8, depth=2, dropout=0.3),
        Dense,
        Plain,
    ],
)
def test_gradients_statistics_and_random_streams_are_those_of_plain_backprop(build):
    assert_same_but_recomputed(build(), torch.randn(6, *SHAPE))


@pytest.mark.zoo
@pytest.mark.parametrize("family", ["gpt2", "bert", "llama"])
def test_hugging_face_models_with_padding_and_a_cache(family):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=20, intermediate_size=32, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    mask = torch.arange(7) < torch.tensor([[7], [4], [5]])
    tokens = torch.randint(20, (3, 7))
    assert_same_but_recomputed(model, {"input_ids": tokens, "attention_mask": mask})


@pytest.mark.zoo
@pytest.mark.parametrize("name", ["resnet18", "densenet121", "efficientnet_b0", "convnext_tiny"])
def test_models_of_torchvision_and_timm(name):
    import timm
    import torchvision

    for model in (torchvision.models.get_model(name), timm.create_model(name)):
        assert_same_but_recomputed(model, torch.randn(2, 3, 32, 32))


def test_its_angles_to_backprop_are_zero():
    x = torch.randn(6, *SHAPE)
    rule = fa_runner.attach(Plain(), "BP", example=x, checkpoint=True)
    angles = fa_runner.alignment(rule, F.nll_loss, x, torch.arange(6) % 4)
    assert [layer["gradient"] for layer in angles.values()] == [0] * 4


class Flat(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.hidden = hidden
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        x = x.clone()
        x += F.relu(self.hidden(x))
        return self.out(x)


class Stepwise(Flat):
    def forward(self, x):
        total = 0
        for _ in range(3):
            x = self.hidden(x).tanh()
            total = total + self.out(x)
        return total


def test_what_cannot_be_recomputed_is_refused_by_name():
    x = torch.randn(6, 8)
    with pytest.raises(SetupError, match=r"cannot cut Stepwise into blocks.*hidden"):
        passed(Stepwise(nn.Linear(8, 8)), x, checkpoint=True)
    with pytest.raises(SetupError, match=r"block 'hidden\.0' again.*in place"):
        passed(Flat(nn.Sequential(nn.Linear(8, 8))), x, checkpoint=True)
    restless = Plain()
    restless.second.register_forward_hook(lambda _, __, output: output * random.random())
    with pytest.raises(RuntimeError, match="other values when run again"):
        passed(restless, torch.randn(6, *SHAPE), checkpoint=True)
    with pytest.raises(SetupError, match="no other rule"):
        passed(Flat(nn.Linear(8, 8)), x, checkpoint=True, layers={"out": "FA"})


def test_fa_run_trains_the_same_weights_and_says_what_it_cannot_combine(fa_run):
    command = ("mode=BP", "model.hidden=[8,8]", "model.norm=batch", "model.dropout=0.2")
    plain = fa_run(*command)
    again = fa_run(*command, "mode.checkpoint=true", "compile=true")
    torch.testing.assert_close(again.weights, plain.weights, rtol=0, atol=0)
    assert again.result["cost"]["flops"] > plain.result["cost"]["flops"]
    assert "Nothing is compiled" in again.out
    assert "K-FAC keeps" in fa_run.error(*command, "mode.checkpoint=true", "preconditioner=kfac")


def test_a_cut_model_that_changes_a_plain_tensor_is_refused():
    class Counting(Plain):
        def forward(self, x):
            self.steps += 1
            return super().forward(x * self.steps)

    model, x = Counting(), torch.randn(4, *SHAPE)
    model.steps = torch.zeros(())
    fa_runner.attach(model, "BP", example=x, checkpoint=True)
    with pytest.raises(SetupError, match=r"changes self\.steps in place"):
        model(x)
