"""Train a plain PyTorch model with an alternative to backpropagation."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fa_runner.angles import alignment
    from fa_runner.callbacks.hugging_face import HuggingFaceCallback
    from fa_runner.callbacks.lightning import LightningCallback
    from fa_runner.errors import SetupError
    from fa_runner.hooks.attach import attach
    from fa_runner.jobs.load_model import load_model
    from fa_runner.kfac.preconditioner import KFAC
    from fa_runner.layers.kinds import register_layer
    from fa_runner.notebook.compare import compare
    from fa_runner.notebook.results import read
    from fa_runner.rules.base import DirectRule, LayerwiseRule
    from fa_runner.rules.pass_rule import PassRule
    from fa_runner.rules.tap_rule import TapRule

__version__ = "0.3.0"

# Resolved on first use, so that `fa-run --help` and `fa-report` never import torch.
_HOMES = {
    "HuggingFaceCallback": "callbacks.hugging_face",
    "LightningCallback": "callbacks.lightning",
    "KFAC": "kfac.preconditioner",
    "DirectRule": "rules.base",
    "LayerwiseRule": "rules.base",
    "PassRule": "rules.pass_rule",
    "SetupError": "errors",
    "TapRule": "rules.tap_rule",
    "alignment": "angles",
    "attach": "hooks.attach",
    "compare": "notebook.compare",
    "load_model": "jobs.load_model",
    "read": "notebook.results",
    "register_layer": "layers.kinds",
}
__all__ = [name for name in _HOMES if not name.endswith("Callback")]  # those two need extras


def __getattr__(name: str) -> Any:
    if name in ("rules", "models", "data"):
        return import_module(f"fa_runner.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fa_runner' has no attribute {name!r}")
    state = random.getstate()  # a library draws from this generator as it is imported
    module = import_module(f"fa_runner.{_HOMES[name]}")
    random.setstate(state)
    return getattr(module, name)
