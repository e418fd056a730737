"""A batch is padded only to its own longest text, and large layers skip what padding is left."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from loops import loop_on
from nets import ALL_MODES, in_zoo
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fa_runner.training.setup import padding

CPU = torch.device("cpu")
WIDTH = 24
TRANSFORMER = ("model=transformer", "model.width=16", "model.depth=1", "model.dropout=0")
# Each needs more of its data or its model than padded tokens give.
REFUSING = ("PEPITA", "FF", "SoftHebb", "CwComp")
QUICK = ("BP", "DFA", "local", "MeZO")
# NP and noisyDFA draw a number for each position, so theirs are other draws of the same noise.
COMPARED = [mode for mode in ALL_MODES if mode not in (*REFUSING, *QUICK, "NP", "noisyDFA")]


def archive(folder, per_position=False):
    generator = np.random.default_rng(0)
    lengths = generator.integers(2, 9, size=60)
    lengths[::15] = WIDTH
    tokens = generator.integers(20, size=(60, WIDTH))
    labels = generator.integers(3, size=tokens.shape if per_position else 60)
    path = folder / "texts.npz"
    np.savez(path, input_ids=tokens, y=labels, attention_mask=np.arange(WIDTH) < lengths[:, None])
    return "dataset=npz", f"dataset.path={path}", "batch_size=4"


def gradients(loop, split, rows):
    batch = loop.examples()[0]
    inputs, targets = next(split.batches([rows]))
    loop.step.gradients(batch._replace(inputs=inputs, targets=targets, indices=rows))
    return inputs, [it.grad for it in loop.parts.model.parameters() if it.grad is not None]


@pytest.mark.parametrize(
    ("mode", "per_position"),
    [
        *((mode, False) for mode in QUICK),
        ("DFA", True),
        *in_zoo(*((mode, False) for mode in COMPARED), ("BP", True), ("local", True)),
    ],
)
def test_trimming_changes_no_gradient(tmp_path, mode, per_position):
    settings = (*archive(tmp_path, per_position), *TRANSFORMER, f"mode={mode}")
    loop = loop_on(CPU, *settings)
    other = loop_on(CPU, *settings)
    if mode in ("EP", "MeZO"):  # they divide a difference by a small number, and its rounding too
        loop.parts.model.double()
        other.parts.model.double()
    train = loop.splits.train
    rows = (train.lengths() < WIDTH).nonzero()[:4, 0]
    inputs, found = gradients(loop, train, rows)
    untrimmed = dataclasses.replace(train, trims=False)
    whole, expected = gradients(other, untrimmed, rows)
    assert inputs.shape[1] == train.lengths()[rows].max() < whole.shape[1] == WIDTH
    assert any(gradient.any() for gradient in expected)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def with_and_without_skipping(monkeypatch, *settings):
    """For each: what gives the gradients of a batch that is mostly padding."""
    for least_weights in (1, 2**40):
        monkeypatch.setattr("fa_runner.training.setup.padding._LEAST_WEIGHTS", least_weights)
        loop = loop_on(CPU, *settings)
        loop.parts.model.double()
        rows = loop.splits.train.lengths().argsort()[[0, 1, 2, -1]]
        yield functools.partial(gradients, loop, loop.splits.train, rows)


@pytest.mark.parametrize(
    ("mode", "per_position"),
    [
        *((mode, False) for mode in ("BP", "DFA")),
        *in_zoo(*((mode, False) for mode in ("local", "MeZO", "NP", *COMPARED))),
        *in_zoo(*((mode, True) for mode in ("BP", "DFA", "local"))),
    ],
)
def test_skipping_padded_rows_changes_no_gradient(tmp_path, monkeypatch, mode, per_position):
    settings = (*archive(tmp_path, per_position), *TRANSFORMER, f"mode={mode}")
    found, expected = (train()[1] for train in with_and_without_skipping(monkeypatch, *settings))
    assert any(gradient.any() for gradient in expected)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)


def test_skipping_padded_rows_saves_their_products(tmp_path, monkeypatch):
    flops = []
    settings = (*archive(tmp_path), *TRANSFORMER, "mode=BP")
    for train in with_and_without_skipping(monkeypatch, *settings):
        with FlopCounterMode(display=False) as counter:
            train()
        flops.append(counter.get_total_flops())
    assert flops[0] < 0.6 * flops[1]


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)
        self.dense = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.ones(4))
        self.gate = nn.Parameter(torch.zeros(4))
        self.output = nn.Linear(4, 3)

    def forward(self, tokens, attention_mask):
        h = self.mixed(self.dense(self.embedding(tokens)))
        return self.output(h.masked_fill(~attention_mask.bool()[..., None], 0).sum(1))


class UnitLength(Summing):
    def mixed(self, h):
        return self.gain * (h / h.norm(dim=-1, keepdim=True))


class Gated(Summing):
    def mixed(self, h):
        return h + self.gate * h.mean(1, keepdim=True)


class CentredInTraining(Summing):
    def mixed(self, h):
        return h - h.mean((0, 1)) if self.training else h


@pytest.mark.parametrize("model", ["UnitLength", "Gated", "CentredInTraining"])
def test_a_model_that_computes_with_its_padding_keeps_its_gradients(tmp_path, monkeypatch, model):
    settings = (*archive(tmp_path), "model=custom", f"model._target_={__name__}.{model}", "mode=BP")
    found, expected = (train()[1] for train in with_and_without_skipping(monkeypatch, *settings))
    torch.testing.assert_close(found, expected)


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)
        self.output = nn.Linear(4 * WIDTH, 3)

    def forward(self, tokens, attention_mask):
        return self.output((self.embedding(tokens) * attention_mask[..., None]).flatten(1))


class MeanOfAll(Flat):
    def forward(self, tokens, attention_mask):
        return self.output(self.embedding(tokens).mean(1).repeat(1, WIDTH))


class CentredBehindDropout(CentredInTraining):
    def mixed(self, h):
        return super().mixed(nn.functional.dropout(h, 0.9, self.training))


@pytest.mark.parametrize(
    "model", ["Flat", "MeanOfAll", "Gated", "CentredInTraining", "CentredBehindDropout"]
)
def test_a_model_whose_answer_depends_on_the_padding_keeps_it(tmp_path, model):
    own = ("model=custom", f"model._target_={__name__}.{model}", "mode=BP")
    loop = loop_on(CPU, *archive(tmp_path), *own)
    assert {batch.inputs.shape[1] for batch in loop.batches.of_epoch(0)} == {WIDTH}


class Noisy(Summing):
    def __init__(self):
        super().__init__()
        self.noise = nn.Sequential(nn.RReLU(), nn.AlphaDropout(0.2), nn.Dropout1d(0.2))
        self.lstm = nn.LSTM(4, 4, num_layers=2, dropout=0.5, batch_first=True)
        self.register_buffer("calls", torch.zeros(()))

    def mixed(self, h):
        if self.training:
            self.calls += 1
            h = self.calls * h * (torch.rand_like(h) > 0.2) + torch.randn_like(h)
        return self.noise(self.lstm(h)[0])


NOISY = ("model=custom", f"model._target_={__name__}.Noisy")


@pytest.mark.parametrize(
    "model",
    [
        (*TRANSFORMER[:-1], "model.dropout=0.5"),
        NOISY,
    ],
)
def test_dropout_does_not_prevent_trimming(tmp_path, model):
    assert loop_on(CPU, *archive(tmp_path), *model, "mode=BP").splits.train.trims


def test_the_trials_leave_buffers_and_random_streams_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(padding, "_LEAST_WEIGHTS", 1)
    loop = loop_on(CPU, *archive(tmp_path), *NOISY, "mode=BP")
    parts = loop.parts
    before = parts.model.calls.clone(), torch.get_rng_state()
    assert padding.can_trim(loop.settings, parts.rule, parts.splits.train)
    padding.skip_padding_in_layers(parts.rule, parts.splits.train)
    torch.testing.assert_close((parts.model.calls, torch.get_rng_state()), before)


def test_scores_do_not_depend_on_the_order_by_length(tmp_path):
    loop = loop_on(CPU, *archive(tmp_path), "model=lstm", "mode=BP", "dataset.test_fraction=0.5")
    loop.measures.batch_size = 4
    expected = loop.measures.scores(loop.splits.changed(trims=False))
    assert loop.splits.test.trims
    assert loop.measures.scores(loop.splits) == pytest.approx(expected)
