"""Stands for a researcher's own models and data."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fa_runner.rules


class Troubled(nn.Module):
    """Fails, diverges or sends its own process a signal after a number of training steps."""

    def __init__(self, input_shape, outputs, trouble="none"):
        super().__init__()
        features = torch.Size(input_shape).numel()
        hidden = [nn.Linear(features, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2)]
        self.layers = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, outputs))
        self.trouble = trouble

    def forward(self, x):
        steps = int(self.layers[2].num_batches_tracked) * self.training
        if steps >= 5 and self.trouble == "crash":
            raise KeyError("<b>[red]$x_1$ & 100%</b>")
        if steps >= 5 and self.trouble == "diverge":
            x = x * torch.nan
        if steps == 30 and os.environ.get("STOP_WITH"):
            Troubled.reached += 1
            if Troubled.reached == int(os.environ["STOP_AT_JOB"]):
                os.kill(os.getpid(), int(os.environ["STOP_WITH"]))
        return self.layers(x)

    reached = 0


class Viewing(nn.Module):
    """Flattens as most tutorials do, which fails in channels-last."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.conv = nn.Conv2d(input_shape[0], 4, 3, padding=1)
        self.fc = nn.Linear(4 * input_shape[1] * input_shape[2], outputs)

    def forward(self, x):
        return self.fc(self.conv(x).relu().view(len(x), -1))


def blobs(samples, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (samples,), generator=generator)
    return TensorDataset(
        torch.randn(samples, 5, generator=generator) + 9 * labels[:, None], labels + 1
    )


def sentences(length):
    random = torch.Generator().manual_seed(0)
    rows = torch.randint(1, 9, (40, 6), generator=random)
    masks = torch.arange(length) < 2 + rows[:, :1] % 4
    tokens = nn.functional.pad(rows, (0, length - 6))
    return [
        {"input_ids": row, "attention_mask": mask, "labels": int(row[0]) % 2}
        for row, mask in zip(tokens, masks, strict=True)
    ]


class Tagger(nn.Module):
    def __init__(self, vocabulary, outputs):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(vocabulary, 8), nn.Linear(8, 8)
        self.fc = nn.Linear(8, outputs)

    def forward(self, tokens, mask):
        states = self.hidden(self.embed(tokens)).tanh()
        return {"states": states, "scores": self.fc((states * mask[..., None]).sum(1))}


class Relay(fa_runner.PassRule):
    """Backprop, if the inner rule is."""

    needs_blocks, default_inner = True, "BP"

    def train(self, network, x, y):
        hidden, output = network.blocks
        given = (activity := hidden(x)).detach().requires_grad_()
        loss = network.loss(logits := output(given))
        (signal,) = torch.autograd.grad(loss, given, retain_graph=True)
        network.backward(loss, {activity: signal})
        return logits, loss


class Noisier(fa_runner.rules.NoisyDFA):
    def __init__(self, *, noise_std=2.0, **options):
        super().__init__(noise_std=noise_std, **options)
