"""Timing rivals in turn, so that a slow spell of the machine hits them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def interleaved(
    rivals: Mapping[str, Callable[[], object]], *, rounds: int, calls: int = 1, warm_up: int = 1
) -> dict[str, float]:
    """The median seconds of one call of each."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(warm_up + rounds):
        for name, call in rivals.items():
            started = _now()
            for _ in range(calls):
                call()
            seconds[name].append((_now() - started) / calls)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def report(what: str, figure: str, target: str, met: bool | None, detail: str = "") -> None:
    verdict = "" if met is None else "met" if met else "MISSED"
    print(f"| {what} | {figure} | {target} | {verdict} | {detail} |", flush=True)


def at_most(what: str, ratio: float, limit: float, detail: str, unit: str = "") -> None:
    report(what, f"{ratio:.2f}{unit}", f"≤ {limit}{unit}", ratio <= limit, detail)


def at_least(what: str, ratio: float, limit: float, detail: str) -> None:
    report(what, f"{ratio:.2f}×", f"≥ {limit}×", ratio >= limit, detail)
