"""This process: its signals, and the other ranks that torchrun started beside it."""

import gc
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path

_is_guest = ContextVar("is_guest", default=False)


class Terminated(KeyboardInterrupt):
    """SIGTERM, handled as Ctrl-C is."""


class RankLost(KeyboardInterrupt):
    """Another rank has failed, so this one stops as it would for Ctrl-C."""


def is_guest() -> bool:
    """Whether the process is a caller's. Then nothing is forked, or changed beyond undoing."""
    return _is_guest.get()


@contextmanager
def as_guest() -> Iterator[None]:
    token = _is_guest.set(True)
    try:
        yield
    finally:
        _is_guest.reset(token)


def new_output_dir() -> str:
    name = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}-{secrets.token_hex(3)}"
    if "torch" not in sys.modules:
        return name
    from fa_runner.ranks import from_first_rank

    return from_first_rank(lambda: name)


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        raise Terminated

    # A launcher that requeues jobs has a handler of its own.
    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def importing() -> Iterator[None]:
    """Imports leave no garbage, and the collector's walks over them take a fifth of their time."""
    was_enabled = gc.isenabled()
    known = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > known and not is_guest():
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def process_group() -> Iterator[None]:
    """Joins the other ranks, if torchrun started this process."""
    if not _under_torchrun():
        yield
        return
    # Imported later, this module would keep the group alive in its default arguments. The
    # group's threads would then outlast Python, and now and then abort the process as it ends.
    import torch.distributed.nn

    # Every rank has to come to the same answer.
    gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    nccl = gpus and torch.distributed.is_nccl_available()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def program(arguments: list[str]) -> list[str] | None:
    """The words that came before the arguments. Of the ranks, only the first has a say."""
    if not _under_torchrun():
        return ["fa-run"]
    if os.environ.get("RANK", "0") != "0":
        return None
    parent = Path(f"/proc/{os.getppid()}/cmdline")
    words = os.fsdecode(parent.read_bytes()).split("\0")[:-1] if parent.exists() else []
    ends_alike = words[len(words) - len(arguments) :] == arguments
    if ends_alike and any("torch" in word for word in words[:3]):
        words = words[: len(words) - len(arguments)]
        return ["torchrun", *words[2:]] if Path(words[1]).name == "torchrun" else words
    here = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    nodes = int(os.environ["WORLD_SIZE"]) // here
    return ["torchrun", f"--nnodes={nodes}", f"--nproc-per-node={here}", "-m", "fa_runner"]


def _under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ
