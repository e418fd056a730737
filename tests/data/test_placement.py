"""Shown without a GPU: the meta device takes its place, and its free memory is a mock."""

import weakref

import pytest
import torch

from fa_runner.data import source, synth_regression
from fa_runner.data.splits import Data

META = torch.device("meta")


def data():
    return Data(synth_regression(20, 10))


def test_a_second_data_set_takes_the_firsts_place():
    first, second = data(), data()
    copy = weakref.ref(first.split(0, META).train.samples)
    assert first.split(1, META).train.samples is copy()
    second.split(0, META)
    assert copy() is None


@pytest.mark.parametrize(("room", "whole"), [(2.1, True), (1.9, False)])
def test_what_takes_half_the_free_memory_is_sent_in_batches(monkeypatch, room, whole):
    monkeypatch.setattr(source, "_free_bytes", lambda device: room * 30 * (256 + 10) * 4)
    splits = data().split(0, META)
    assert (splits.train.samples.inputs.is_meta, not splits.notes) == (whole, whole)
    assert all(part.is_meta for part in splits.test.head(4))
