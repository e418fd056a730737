import pytest

from fa_runner.training.setup.data import _load


@pytest.fixture
def repeats_count(monkeypatch):
    """The stored runs' texts repeat themselves, so today their test parts are refused as copies.

    With this no repeat is long enough, and they stand for the runs on any other text.
    """
    monkeypatch.setattr("fa_runner.data.passages.PASSAGE", 5000)
    _load.cache_clear()
    yield
    _load.cache_clear()
