"""Unedited models of many kinds, each with a batch and a loss."""

import pytest
import torch
import torchvision
from nets import batch, gradients, randomised
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import models


class Sequence(nn.Module):
    def __init__(self, body, width, time_axis=1):
        super().__init__()
        self.embed, self.body, self.head = nn.Linear(6, 8), body, nn.Linear(width, 4)
        self.time_axis = time_axis

    def forward(self, x):
        output = self.body(self.embed(x.movedim(1, self.time_axis)))
        output = output[0] if isinstance(output, tuple) else output
        return self.head(output.mean(self.time_axis))


class CellLoop(nn.Module):
    def __init__(self, kind=nn.LSTMCell):
        super().__init__()
        self.cell, self.head = kind(6, 8), nn.Linear(8, 4)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.head(state[0] if isinstance(state, tuple) else state)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def vgg():
    from torchvision.models.vgg import VGG, make_layers

    # vgg11's own classifier has 120 million weights, which is too slow in float64.
    with torch.device("meta"):
        model = VGG(nn.Identity(), init_weights=False, num_classes=4)
    model.features = make_layers([8, "M", 8, 8, "M"])
    for index, layer in ((0, nn.Linear(392, 16)), (3, nn.Linear(16, 16)), (6, nn.Linear(16, 4))):
        model.classifier[index] = layer
    return model


IMAGE, STEPS = (3, 32, 32), (3, 6)
ARCHITECTURES = {
    "resnet18": (lambda: torchvision.models.resnet18(num_classes=4), IMAGE),
    "vgg": (vgg, IMAGE),
    "mobilenet_v2": (
        lambda: torchvision.models.mobilenet_v2(num_classes=4, width_mult=0.25),
        IMAGE,
    ),
    "mobilenet_v3": (lambda: torchvision.models.mobilenet_v3_small(num_classes=4), IMAGE),
    "vit": (lambda: torchvision.models.VisionTransformer(32, 16, 2, 2, 8, 16, 0.1, 0.1, 4), IMAGE),
    "encoder": (lambda: Sequence(encoder(batch_first=True, norm_first=True), 8), STEPS),
    "encoder, time first": (lambda: Sequence(encoder(), 8, 0), STEPS),
    "gpt2": (gpt2, None),
    "nn.LSTM": (lambda: Sequence(nn.LSTM(8, 7, 2, batch_first=True), 7), STEPS),
    "nn.LSTM, time first": (
        lambda: Sequence(nn.LSTM(8, 7, bidirectional=True, proj_size=3), 6, 0),
        STEPS,
    ),
    "nn.LSTMCell": (CellLoop, STEPS),
    "nn.GRU": (lambda: Sequence(nn.GRU(8, 3, 2, batch_first=True, bidirectional=True), 6), STEPS),
    "nn.RNN": (lambda: Sequence(nn.RNN(8, 7, 2, dropout=0.2), 7, 0), STEPS),
    "nn.GRUCell": (lambda: CellLoop(nn.GRUCell), STEPS),
    "nn.RNNCell": (lambda: CellLoop(nn.RNNCell), STEPS),
    "our lstm": (lambda: models.lstm(STEPS, 4, width=7, depth=2), STEPS),
    "our lstm, peepholes": (lambda: models.lstm(STEPS, 4, width=7, peepholes=True), STEPS),
    "our resnet": (lambda: models.resnet((3, 8, 8), 4, depth=8, width=4), (3, 8, 8)),
    "our vit": (lambda: models.vit((3, 8, 8), 4, width=8, depth=2), (3, 8, 8)),
}
every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


class Case:
    def __init__(self, name):
        build, shape = ARCHITECTURES[name]
        self.model = randomised(build())
        self.x, self.y = (
            batch(*shape)
            if shape
            else ({"input_ids": torch.randint(11, (5, 3))}, torch.randint(11, (5, 3)))
        )
        self.options = {} if shape else {"output": "lm_head"}
        self.loss = F.cross_entropy if shape else lambda out, y: F.cross_entropy(out.logits.mT, y)

    def attach(self, mode, **options):
        return fa_runner.attach(self.model, mode, example=self.x, **self.options, **options)

    def gradients(self, rule=None):
        torch.manual_seed(1)  # the same dropout
        return gradients(self.model, rule, self.x, self.y, self.loss)
