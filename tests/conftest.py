import gc
import os

import pytest
import quick_hydra
import torch
import yaml
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Nothing in the suite may reach W&B or a model hub, whatever the developer has set up.
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ.update(WANDB_ERROR_REPORTING="false", NETRC=os.devnull, HF_HUB_OFFLINE="1")

# Composing configs makes many objects, and each full collection walks all that torch has imported.
gc.set_threshold(50_000, 20, 100)
quick_hydra.install()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def doubles_by_default():
    """transformers 4 builds its causal mask in the default type."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def configs(capsys):
    """Those of a command's jobs."""
    from fa_runner.cli.run import main

    def compose(*arguments):
        assert main(["--cfg", *arguments]) == 0
        return list(yaml.safe_load_all(capsys.readouterr().out))

    return compose


@pytest.fixture
def fa_run(tmp_path, capsys, monkeypatch):
    """The real command's `main`, in this process and in an empty folder."""
    from commands import Runner

    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    threads = torch.get_num_threads()
    yield Runner(tmp_path, capsys, monkeypatch)
    torch.set_num_threads(threads)


@pytest.fixture
def repeats_count(monkeypatch):
    """The stored runs' texts repeat themselves, so today their test parts are refused as copies.

    With this no repeat is long enough, and they stand for the runs on any other text.
    """
    from fa_runner.training.setup.data import _load

    monkeypatch.setattr("fa_runner.data.passages.PASSAGE", 5000)
    _load.cache_clear()
    yield
    _load.cache_clear()
