"""A researcher's models, data and rules, for a pipeline."""

import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

import fa_runner


class Tagger(nn.Module):
    """It has padding, a mask that every block reads, dropout and batch norm."""

    def __init__(self, vocabulary, outputs):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 8)
        self.blocks = nn.ModuleList(Mixer() for _ in range(3))
        self.fc = nn.Linear(8, outputs)

    def forward(self, tokens, mask):
        states = self.embed(tokens)
        real = mask[..., None].to(states.dtype)
        for block in self.blocks:
            states = block(states, real)
        return self.fc((states * real).sum(1) / real.sum(1))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, bias=False)
        self.norm = nn.BatchNorm1d(8)

    def forward(self, states, real):
        mean = (states * real).sum(1) / real.sum(1)
        mixed = states + self.norm(self.linear(mean))[:, None]
        return F.dropout(mixed.tanh(), 0.2, self.training)


class Functional(nn.Module):
    """Its activations are functions. `quirk` is what one part takes from another."""

    def __init__(self, outputs, quirk="none"):
        super().__init__()
        self.first = nn.Linear(64, 16)
        self.second = nn.Linear(16, 16)
        self.third = nn.Linear(16, 16)
        self.last = nn.Linear(16, outputs)
        self.quirk = quirk
        if quirk == "tied":
            self.third.weight = self.second.weight
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        x = x.flatten(1)
        early = F.relu(self.first(x))
        hidden = F.dropout(early, 0.1, self.training)
        hidden = F.dropout(F.relu(self.second(hidden)), 0.1, self.training)
        hidden = F.relu(self.third(hidden))
        if self.quirk == "input":
            hidden = hidden * ~(x[:, 20:36] > 2)  # few samples have such a pixel
        if self.quirk == "early":
            hidden = hidden * ~(early > 100)
        return self.last(hidden)


class Failing(nn.Module):
    """Its upper half fails in a step, in the way that the environment says."""

    def __init__(self, outputs):
        super().__init__()
        halves = [
            (nn.Linear(inputs, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.2))
            for inputs in (64, 32, 32)
        ]
        self.layers = nn.Sequential(nn.Flatten(), *sum(halves, ()), nn.Linear(32, outputs))

    def forward(self, x):
        output = self.layers(x)
        step = int(self.layers[10].num_batches_tracked) * self.training
        if step == int(os.environ.get("FAIL_AT", -1)):
            if os.environ["FAIL_BY"] == "error":
                raise KeyError("no such thing")
            os.kill(os.getpid(), int(os.environ["FAIL_BY"]))
        return output


def jittered():
    x = torch.randn(280, 64, generator=torch.Generator().manual_seed(0))
    held_out = [TensorDataset(part, part[:, :3].argmax(1)) for part in x[200:].chunk(2)]
    return {"train": Jittered(x[:200]), "val": held_out[0], "test": held_out[1]}


class Jittered(Dataset):
    """It draws for each sample, as an augmentation does."""

    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        label = int(self.x[index, :3].argmax())
        return self.x[index] + 0.1 * torch.randn(64), label


class Centred(fa_runner.TapRule):
    """Draws each class towards a running mean that it keeps for each tap."""

    def head(self, site):
        head = nn.Linear(site.shape[0], site.outputs)
        head.register_buffer("mean", torch.zeros(site.shape[0]))
        return head

    def objective(self, visit):
        if not visit.batch.probing:
            visit.head.mean.lerp_(visit.activity.detach().mean(0), 0.1)
        return visit.task_loss(visit.head(visit.activity - visit.head.mean))


class Noisy(fa_runner.DirectRule):
    """It does not say that it needs no error, and draws from the global stream."""

    needs_targets = True

    def source(self, error, batch):
        return -(batch.targets + 0.1 * torch.randn_like(batch.targets)) * batch.weights


class Late(fa_runner.DirectRule):
    """It sends the mean error of the step before, which only the last stage has."""

    def __init__(self, start=0, **options):
        super().__init__(**options)
        self.start = start
        self.last = 0.0

    def source(self, error, batch):
        sent = torch.zeros_like(error) + (self.last if batch.step >= self.start else 0)
        self.last = error.mean(0)
        return sent


class Weighted(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(torch.tensor([20.0] + [1.0] * 9), ignore_index=3)


def spread_of_losses(output, targets):
    return F.cross_entropy(output, targets, reduction="none").exp().std()


class Clipping(torch.optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 10.0)
        return super().step(closure)
