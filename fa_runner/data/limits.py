"""Refusing a file that cannot fit in memory, before it is read."""

from pathlib import Path

from fa_runner.errors import SetupError


def require_room(needed: float, max_bytes: float, what: str) -> None:
    if needed > max_bytes:
        raise SetupError(
            f"{what} needs about {needed / 2**20:,.0f} MB, and the limit is "
            f"{max_bytes / 2**20:,.0f} MB. Use a part of it, or raise limits.memory_mb."
        )


def require_readable(path: str, growth: int, max_bytes: float) -> None:
    """`growth` is the bytes of memory that a byte of the file takes while it is read."""
    if not Path(path).is_file():
        raise SetupError(f"dataset.path={path} is not a file.")
    require_room(Path(path).stat().st_size * growth, max_bytes, f"Reading {path}")
