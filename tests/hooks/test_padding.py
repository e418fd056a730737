"""Padding that is masked changes no gradient and no K-FAC factor."""

import copy

import pytest
import torch
from nets import assert_same, awake
from torch import nn
from torch.nn import functional as F

import fa_runner

LENGTHS = torch.tensor([3, 2, 3, 1, 2])


class Encoder(nn.Module):
    def __init__(self, per_position, batch_first=True):
        super().__init__()
        self.per_position, self.axis = per_position, int(batch_first)
        self.embed, self.head = nn.Embedding(9, 8), nn.Linear(8, 4)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=batch_first) for _ in range(2)
        )

    def forward(self, tokens, attention_mask=None):
        h, real = self.embed(tokens.movedim(1, self.axis)), tokens > 0
        for block in self.blocks:
            h = block(h, src_key_padding_mask=~real)
        h = h.movedim(self.axis, 1)
        return self.head(h if self.per_position else h[:, 0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 8), nn.Linear(8, 4)
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0][torch.arange(5), LENGTHS - 1])


MODELS = {
    "pooled": lambda: Encoder(False),
    "time first": lambda: Encoder(False, batch_first=False),
    "per position": lambda: Encoder(True),
    "recurrent": Recurrent,
}


FORMS = {
    "ones": lambda real: real.long(),
    "additive": lambda real: ~real * -1e9,
    "segments": lambda real: real * (1 + torch.arange(real.shape[1]) // 2),
}


def trained(base, mode, length, *, kfac=False, by_keyword=None, **options):
    """With a length of 5, batch and time have the same size."""
    model, mask = copy.deepcopy(base), torch.arange(length) < LENGTHS[:, None]
    tokens = (1 + torch.arange(5)[:, None] + torch.arange(length)) * mask
    per_position = getattr(model, "per_position", False)
    y = tokens % 4 if per_position else torch.arange(5) % 4
    rule = awake(fa_runner.attach(model, mode, example=tokens[:, :3], **options))
    preconditioner = fa_runner.KFAC(rule) if kfac else None

    def loss_fn(output, y):
        if y.shape == mask.shape:
            output, y = output[mask], y[mask]
        return F.cross_entropy(output.flatten(0, -2), y.flatten())

    if by_keyword:
        rule.backward(loss_fn, {"tokens": tokens, "attention_mask": by_keyword(mask)}, y, range(5))
    else:
        rule.set_targets(y, range(5), mask)
        loss_fn(model(tokens), y).backward()
    if preconditioner:
        preconditioner.step()
    factors = preconditioner and [m["mean"] for m in preconditioner.state_dict()["moments"]]
    return [p.grad for p in (*model.parameters(), *rule.parameters())], factors or []


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", ["FA", "DFA", "sDFA", "DRTP", "DKP", "F3", "predsim", "NDFA"])
def test_padding_changes_no_gradient(name, mode):
    base = MODELS[name]().double()
    assert_same(trained(base, mode, 5), trained(base, mode, 3))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", ["BP", "DFA"])
def test_padding_changes_no_factor(name, mode):
    base = MODELS[name]().double()
    assert_same(trained(base, mode, 5, kfac=True), trained(base, mode, 3, kfac=True), 1e-8)


@pytest.mark.parametrize("mode", ["DFA", "local"])
@pytest.mark.parametrize("name", ["pooled", "per position"])
@pytest.mark.parametrize("form", FORMS)
def test_the_models_attention_mask_serves_when_none_is_given(name, mode, form):
    base = MODELS[name]().double()
    assert_same(trained(base, mode, 7, by_keyword=FORMS[form]), trained(base, mode, 3))


@pytest.mark.parametrize("mode", ["FA", "DFA"])
def test_no_noise_lands_on_padding(mode):
    (embedding, *_), _ = trained(Encoder(False).double(), mode, 7, noise_std=1.0)
    assert (bool(embedding[0].any()), bool(embedding[1].all())) == (False, True)


def test_an_attention_mask_that_is_true_at_padding_is_refused():
    with pytest.raises(RuntimeError, match="may mean the opposite"):
        trained(Encoder(False).double(), "DFA", 3, by_keyword=torch.logical_not)


def test_a_mask_of_another_shape_is_refused():
    rule = fa_runner.attach(Recurrent(), "DFA", example=torch.ones(5, 3).long())
    with pytest.raises(ValueError, match=r"\(5, positions\), not \(3, 5\)"):
        rule.set_targets(torch.zeros(5).long(), mask=torch.ones(3, 5))


class WithClassToken(Encoder):
    def forward(self, tokens, attention_mask=None):
        return super().forward(F.pad(tokens, (1, 0), value=1))


@pytest.mark.parametrize("mode", ["DFA", "local", "FDFA"])
def test_a_mask_that_lacks_the_class_token_is_refused_once_there_is_padding(mode):
    model, tokens, y = WithClassToken(False), torch.ones(5, 3).long(), torch.arange(5) % 4
    rule = fa_runner.attach(model, mode, example=tokens, inner="FA")
    rule.backward(F.cross_entropy, {"tokens": tokens, "attention_mask": tokens}, y)
    tokens[0, -1] = 0
    with pytest.raises(RuntimeError, match="does not have the mask's positions"):
        rule.backward(F.cross_entropy, {"tokens": tokens, "attention_mask": tokens}, y)
    model.zero_grad()
    awake(rule).backward(F.cross_entropy, tokens, y, mask=F.pad(tokens, (1, 0), value=1))
    assert model.embed.weight.grad.any(1).tolist()[:2] == [False, True]
