"""The caller's process. A call finds it as `fa-run` finds a new one, and leaves it as it was."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from fa_runner.config.hydra_compat import hydra_restored
from fa_runner.jobs import stacks
from fa_runner.jobs.notebook_bar import import_tqdm_quietly
from fa_runner.jobs.process import as_guest
from fa_runner.streams import global_streams_restored
from fa_runner.training.setup.data import forget_data

# All of this belongs to the whole process, so calls from several threads take turns.
_ONE_AT_A_TIME = threading.RLock()
_WANDB_SERVICE = "WANDB_SERVICE"


@contextmanager
def process_restored() -> Iterator[None]:
    with _ONE_AT_A_TIME, ExitStack() as stack:
        stack.enter_context(as_guest())
        stack.enter_context(hydra_restored())
        stack.enter_context(_libraries_restored())
        stack.enter_context(_random_state_restored())
        stack.enter_context(_torch_settings_restored())
        stack.enter_context(_denormals_flushed())
        stack.enter_context(_usual_torch_modes())
        import_tqdm_quietly()
        _forget_files()
        stack.callback(_forget_files)
        yield


def _forget_files() -> None:
    """A file may be edited between two calls, and its data need not stay in memory."""
    forget_data()
    stacks.forget_sizes()


@contextmanager
def _libraries_restored() -> Iterator[None]:
    names = ("CUBLAS_WORKSPACE_CONFIG", "WANDB_ERROR_REPORTING")
    variables = {name: os.environ.get(name) for name in names}
    had_wandb = _WANDB_SERVICE in os.environ
    optuna = logging.getLogger("optuna")
    verbosity = optuna.level or logging.INFO  # which its import sets
    try:
        yield
    finally:
        if _WANDB_SERVICE in os.environ and not had_wandb:
            sys.modules["wandb"].teardown()
        if optuna.level:
            optuna.setLevel(verbosity)
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)


@contextmanager
def _random_state_restored() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    with global_streams_restored(torch.device("cpu")), torch.random.fork_rng(gpus):
        yield


@contextmanager
def _torch_settings_restored() -> Iterator[None]:
    backends: Any = torch.backends
    with ExitStack() as stack:
        # The stack undoes these last, since PyTorch's older switches write over them.
        for operation in (
            backends.cuda.matmul,
            backends.mkldnn.matmul,
            backends.cudnn.conv,
            backends.cudnn.rnn,
        ):
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        with suppress(RuntimeError):  # they cannot be read once the newer ones disagree
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        stack.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if torch.cuda.is_available():
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        stack.enter_context(_determinism_restored())
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def _determinism_restored() -> Iterator[None]:
    def state() -> tuple[bool, bool]:
        warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
        return torch.are_deterministic_algorithms_enabled(), warns_only

    before = state()
    try:
        yield
    finally:
        if state() != before:  # setting it imports the compiler
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """In this thread alone. PyTorch's are started first, or they would keep the setting."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.ones(2**17, device="cpu").sum()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextmanager
def _usual_torch_modes() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
