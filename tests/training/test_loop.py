import io
import random

import numpy as np
import pytest
import torch
from loops import loop_on
from nets import ONE_OF_EACH, THE_OTHERS, assert_same, in_zoo
from torch.utils.data import Subset

CPU = torch.device("cpu")
SHARED = ("model.hidden=[10,10]", "model.dropout=0.2", "model.norm=batch", "epochs=2")
SHARED += ("batch_size=400", "alignment.every=3")


class Jittered(torch.utils.data.Dataset):
    """Draws from all three global streams, as a user's transforms may."""

    def __init__(self):
        self.transform = lambda x: x + torch.randn(3) + random.random() + np.random.rand()

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.transform(torch.full((3,), index / 60)), index % 2


def jittered():
    test = Jittered()
    test.transform = torch.neg
    return Subset(Jittered(), range(12, 60)), Subset(test, range(12))


def trained(overrides, stops=()):
    records = []
    loop = loop_on(CPU, *overrides, log=records.append)
    while not loop.finished:
        loop.advance()
        if loop.progress.step in stops:
            torch.save(loop.state_dict(), file := io.BytesIO())
            loop = loop_on(CPU, *overrides, log=records.append)
            loop.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    state = loop.state_dict()
    timeless = [{k: v for k, v in record.items() if k != "seconds"} for record in records]
    return timeless, [state[key] for key in ("model", "best_model", "rule")]


STREAMED = f"dataset=custom dataset._target_={__name__}.jittered batch_size=12"


@pytest.mark.parametrize(
    "choice",
    [
        *(f"mode={mode}" for mode in ONE_OF_EACH),
        *in_zoo(*(f"mode={mode}" for mode in THE_OTHERS)),
        "preconditioner=kfac dataset.crop=1",
        STREAMED,
        f"{STREAMED} dataset.workers=1",
    ],
)
def test_stopping_within_an_epoch_changes_nothing(choice):
    overrides = (*SHARED, *choice.split())
    (records, state), (expected_records, expected) = trained(overrides, (2, 5)), trained(overrides)
    assert records == expected_records
    assert_same(state, expected, 0, equal_nan=True)


@pytest.mark.parametrize(("patience", "epochs"), [("1", 5), ("null", 6)])
def test_no_epoch_counts_before_the_output_layer_learns(patience, epochs):
    """At these rates all epochs tie, and the first that counts is the best."""
    rule = ("mode=SoftHebb", "mode.unsupervised_epochs=3", "mode.rate=0", "lr=1e-30")
    run = ("model.hidden=[8]", "batch_size=2000", "epochs=6", f"patience={patience}")
    loop = loop_on(CPU, *rule, *run)
    while not loop.finished:
        loop.advance()
    assert (loop.summary()["best_epoch"], loop.progress.epoch) == (4, epochs)
