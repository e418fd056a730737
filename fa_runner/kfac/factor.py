"""One Kronecker factor: a running second moment of rows, and its damped inverse."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.ranks import average_over_ranks, world_size

# Keeps the inverse finite for a layer that has had no signal yet.
FLOOR = 1e-20


class Moment:
    """A running mean that is exact from its first value on."""

    def __init__(self, name: str, shape: tuple[int, ...], like: Tensor) -> None:
        self.name, self.shape = name, shape
        self._like = like
        self.mean: Tensor | None = None
        self.inverse: Tensor | None = None
        self._updates = 0
        self._sum: Tensor | None = None
        self.count: float | Tensor = 0.0

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self._like.dtype, torch.float32)

    def accumulate(self, addend: Tensor) -> None:
        self._sum = addend if self._sum is None else self._sum.add_(addend)

    def commit(self, decay: float, *, may_overflow: bool | Tensor) -> None:
        """A step whose rows were all ignored is left out, as is one that a GradScaler drops."""
        total, count = self._sum, self.count
        self._sum, self.count = None, 0.0
        if total is None or not (isinstance(count, Tensor) or count):
            return
        if world_size() > 1:
            count = torch.as_tensor(count, dtype=total.dtype, device=total.device).clone()
            average_over_ranks(count)
            average_over_ranks(total)
        total /= count
        if isinstance(count, Tensor) or may_overflow is not False:
            dropped = (~total.isfinite().all() & may_overflow) | (count == 0)
            if self.mean is not None and not dropped.is_cpu:
                total = torch.where(dropped, self.mean, total)
            elif not dropped.is_meta and dropped:
                return
        self._updates += 1
        rate = max(1 - decay, 1 / self._updates)
        self.mean = total if self.mean is None else self.mean.lerp_(total, rate)

    def invert(self, damping: float) -> None:
        """As a diagonal. Damping is relative to the mean eigenvalue, so it suits any signal."""
        if self.mean is not None:
            self._require_finite()
            self.inverse = 1 / (self.mean + damping * self.mean.mean() + FLOOR)

    def state_dict(self) -> dict[str, Tensor | int | None]:
        return {"mean": self.mean, "inverse": self.inverse, "updates": self._updates}

    def load_state_dict(self, state: dict) -> None:
        self.mean, self.inverse = (
            None if state[key] is None else state[key].to(self._like.device, self.dtype, copy=True)
            for key in ("mean", "inverse")
        )
        self._updates = state["updates"]

    def _require_finite(self) -> None:
        if self.mean is not None and not self.mean.isfinite().all():
            raise FloatingPointError(f"K-FAC's statistics of {self.name} are not finite.")


class Factor(Moment):
    """Kept as diagonal blocks of at most `block` rows. With `block=0` it is a multiple of I."""

    def __init__(self, name: str, groups: int, size: int, block: int, like: Tensor) -> None:
        self.groups, self.size = groups, size
        self.blocks = math.ceil(size / block) if block else 0
        self.block = math.ceil(size / self.blocks) if block else 0
        shape = (groups, self.blocks, self.block, self.block) if block else ()
        super().__init__(name, shape, like)

    def add(self, rows: Tensor, weight: float | Tensor = 1.0) -> None:
        """`rows` has the shape (groups, n, size)."""
        rows = rows.to(self.dtype)
        if self.blocks:
            pieces = self._split(rows)
            self.accumulate((pieces.mT @ pieces).mul_(weight))
        else:
            self.accumulate(rows.square().sum() * (weight / (self.groups * self.size)))

    def invert(self, damping: float) -> None:
        if self.mean is None or not self.blocks:
            super().invert(0.0)
            return
        self._require_finite()
        level = self.mean.diagonal(dim1=-2, dim2=-1).sum() / (self.groups * self.size)
        for _ in range(12):
            damped = self.mean.clone()
            damped.diagonal(dim1=-2, dim2=-1).add_(damping * level + FLOOR)
            root, failures = torch.linalg.cholesky_ex(damped)
            if not failures.any():
                self.inverse = torch.cholesky_inverse(root).contiguous()
                return
            damping = max(10 * damping, 1e-6)
        raise FloatingPointError(f"K-FAC's factor of {self.name} has no inverse at any damping.")

    def solve(self, rows: Tensor) -> Tensor:
        """rows · factor⁻¹, for rows of the shape (groups, n, size)."""
        rows = rows.to(self.dtype)
        if self.inverse is None:
            return rows
        if not self.blocks:
            return rows * self.inverse
        return (self._split(rows) @ self.inverse).transpose(1, 2).flatten(2)[..., : self.size]

    def describe(self) -> str:
        if not self.blocks:
            return "scalar"
        copies = self.groups * self.blocks
        return f"{self.block}²" if copies == 1 else f"{copies}×{self.block}²"

    def _split(self, rows: Tensor) -> Tensor:
        if padding := self.blocks * self.block - self.size:
            rows = F.pad(rows, (0, padding))
        return rows.unflatten(2, (self.blocks, self.block)).transpose(1, 2)
