"""What differs on macOS and Windows, as far as it can be imitated."""

import io
import sys

import pytest
import torch
from torch.utils.data import TensorDataset

from fa_runner import SetupError
from fa_runner.cli import report
from fa_runner.data.source import Streamed


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_that_is_not_utf8(fa_run, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding))
    outcome = fa_run("-m", "seed=0,1", "model.hidden=[8]")
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    assert (outcome.status, report.main([str(outcome.folder)])) == (0, 0)
    sys.stdout.flush()
    assert written.getvalue().decode(encoding).count("finished: test accuracy") == 2
    assert "±" in (outcome.folder / "comparison.md").read_text("utf-8")


def test_workers_that_are_spawned_read_the_data_or_say_why_not(monkeypatch):
    monkeypatch.setattr("fa_runner.data.source.START_METHOD", "spawn")
    dataset, rows = TensorDataset(torch.arange(4.0), torch.arange(4)), torch.arange(4).chunk(2)
    streamed = Streamed(dataset, b"", 1, torch.arange(4), torch.arange(4), torch.arange(4), "")
    assert [y.tolist() for _, y in streamed.read(rows)] == [[0, 1], [2, 3]]
    dataset.transform = lambda x: x
    with pytest.raises(SetupError, match=r"dataset\.workers=0"):
        next(streamed.read(rows))
