"""The device that a job runs on, PyTorch's settings for it, and the memory that the job takes."""

import ctypes
import functools
import gc
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import joblib
import torch

from fa_runner.errors import SetupError, first_line
from fa_runner.hooks.float32 import without_onednn_rounding
from fa_runner.jobs.process import is_guest
from fa_runner.schema import Settings
from fa_runner.torch_compat import CPU_ATTENTION, has_wide_onednn
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.setup.memory import return_freed_memory

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MOST_POSITIONS_ON_MKL = 256


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise SetupError(f"device={name}, but PyTorch finds no CUDA GPU. Use device=auto or cpu.")
    if device.index is not None and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise SetupError(
            f"device={name} would put every rank on one GPU. Use device=cuda, and choose the "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise SetupError(f"There is no GPU {index}: PyTorch finds {torch.cuda.device_count()}.")
    return torch.device("cuda", index)


def usable_threads() -> int:
    """PyTorch's own number knows nothing of a container's CPU quota."""
    return min(torch.get_num_threads(), joblib.cpu_count())


def configure(settings: Settings, device: torch.device) -> None:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    elif not is_guest() and (threads := usable_threads()) < torch.get_num_threads():
        torch.set_num_threads(threads)
    deterministic = settings.deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not deterministic
        tf32 = settings.precision == "tf32"
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = tf32
    else:
        speed_up_cpu()


@contextmanager
def threads_for(parts: Assembly) -> Iterator[None]:
    """One thread for a step of small operations, which take longer to hand out than to do.

    That holds whatever `threads` says, so a run is repeated exactly with the number that it stored.
    """
    threads = torch.get_num_threads()
    trains_on_cores = threads > 1 and parts.device.type == "cpu" and not parts.is_untrained
    if not (trains_on_cores and parts.cost.has_small_operations):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def why_unusable(device: torch.device) -> str | None:
    """After a device-side assert, every later call on a GPU fails until the process ends."""
    try:
        if device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return first_line(error)
    return None


def speed_up_cpu() -> None:
    if not is_guest():
        _prepare_process()
    if _onednn_keeps_float32():
        torch.set_float32_matmul_precision("medium")
        _keep_short_attention_on_mkl()


@functools.cache
def _keep_short_attention_on_mkl() -> torch.library.Library:
    """Its kernel makes many small products, and oneDNN is slow to start each.

    The replacement lasts as long as the returned library, which the cache holds.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for name in CPU_ATTENTION:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_attention, kernel), "CPU", with_keyset=True)
    return library


def _attention(kernel: Any, keys: Any, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`first` is the queries, or the output's gradient."""
    is_short = first.shape[-2] <= _MOST_POSITIONS_ON_MKL
    with without_onednn_rounding() if is_short else nullcontext():
        return kernel.call_boxed(keys, first, *args, **kwargs)


@functools.cache
def _prepare_process() -> None:
    # Threads inherit this when they start, so it has to come before the first parallel op.
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each large activation is returned to the kernel and faulted in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def _is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (info.read_text("utf-8") if info.exists() else platform.processor())


@functools.cache
def _onednn_keeps_float32() -> bool:
    """MKL leaves half of an AMD core idle. Permitting bf16 hands float32 products to oneDNN.

    oneDNN takes up the permission only with AMX, which the check below would notice.
    """
    if not (_is_amd() and has_wide_onednn()):
        return False
    torch.set_float32_matmul_precision("medium")
    square = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    exact = square.double() @ square.double()
    product = square @ square
    torch.set_float32_matmul_precision("highest")
    return bool((product - exact).norm() <= 1e-6 * exact.norm())


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


@contextmanager
def collected_afterwards() -> Iterator[None]:
    """Hooks tie a model and its rule in a cycle, which only the collector frees.

    Freezing spares it a walk over all that torch has imported, which takes longer than a small job.
    """
    freezes = not (is_guest() and gc.get_freeze_count())  # what a caller froze has to stay so
    if freezes:
        gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        return_freed_memory()
        if freezes:
            gc.unfreeze()


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        return_freed_memory()
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return


def peak_memory_mb(device: torch.device) -> float | None:
    """Allocated by tensors on a GPU; resident in the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), None)
