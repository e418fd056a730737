"""The approximate curvature: its factors, and the blocks that precondition a gradient."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.layers.base import MatrixLayer
from fa_runner.ranks import average_over_ranks, world_size

# Keeps the inverse finite for a layer that has had no signal yet.
FLOOR = 1e-20


class Moment:
    """A running mean that is exact from its first value on."""

    def __init__(self, name: str, shape: tuple[int, ...], like: Tensor) -> None:
        self.name = name
        self.shape = shape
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
        total = self._sum
        count = self.count
        self._sum = None
        self.count = 0.0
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
        self.groups = groups
        self.size = size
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


Gradients = Mapping[Tensor, Tensor]
_PATCH_BUDGET = 2**24  # numbers in the patches that are held at once


@dataclass(eq=False)
class KroneckerBlock:
    """Curvature ≈ G ⊗ A, with A over the inputs and G over δ. A lone bias has G alone."""

    layers: list[MatrixLayer]  # more than one where a weight is shared
    weight: Tensor | None
    bias: Tensor | None
    forward: Factor | None
    backward: Factor
    feeds_forward: bool = True  # False where another block collects the shared A

    def add_inputs(
        self,
        layer: MatrixLayer,
        inputs: Tensor,
        real: Tensor | None,
        shares: Tensor | None,
        mass: float | Tensor,
    ) -> None:
        """Each row counts for `mass` times its share, unless `real` says that it is padding."""
        if self.forward is None or not self.feeds_forward:
            return
        chunks = [inputs]
        if inputs.ndim > -layer.channel_axis > 1:
            spread = layer.weight[0, 0].numel()
            chunks = list(inputs.split(max(1, _PATCH_BUDGET // (inputs[0].numel() * spread))))
        end = 0
        for chunk in chunks:
            rows = self._rows(layer, chunk)
            part = slice(end, end := end + rows.shape[1])
            own = None if shares is None else shares[part]
            if real is not None:
                rows = rows[:, real[part]]
                own = None if own is None else own[real[part]]
            self.forward.add(rows if own is None else rows * own.sqrt()[:, None], mass)
            count = rows.shape[1] if own is None else own.sum()
            self.forward.count = self.forward.count + count * mass

    def precondition(self, gradients: Gradients) -> dict[Tensor, Tensor]:
        """G⁻¹ [∇W ∇b] A⁻¹"""
        layer = self.layers[0]
        if any(p is not None and p not in gradients for p in (self.weight, self.bias)):
            return {}
        columns = [] if self.weight is None else [layer.as_matrix(gradients[self.weight])]
        if self.bias is not None:
            columns.append(gradients[self.bias].view(layer.groups, -1, 1))
        matrix = torch.cat(columns, 2)
        if self.forward is not None:
            matrix = self.forward.solve(matrix)
        return self._unpack(self.backward.solve(matrix.mT).mT)

    def precondition_parts(self, inputs: Tensor, delta: Tensor) -> dict[Tensor, Tensor]:
        """(δG⁻¹)ᵀ(aA⁻¹): the same, and far cheaper for a batch that is smaller than the layer."""
        assert self.forward is not None
        layer = self.layers[0]
        left = self.backward.solve(layer.output_rows(delta)).mT
        right = self.forward.solve(self._rows(layer, inputs))
        assert self.weight is not None
        if self.bias is None:
            return {self.weight: layer.as_weight(left @ right)}
        return {
            self.weight: layer.as_weight(left @ right[..., :-1].contiguous()),
            self.bias: (left @ right[..., -1:].contiguous()).flatten(),
        }

    def parts_are_cheaper(self, rows: int) -> bool:
        if self.forward is None:
            return False
        a = self.forward
        g = self.backward
        apart = rows * (a.size * a.block + g.size * g.block + a.size * g.size)
        return apart < a.size * g.size * (a.block + g.block)

    def describe(self) -> str:
        backward = f"G {self.backward.describe()}"
        if self.forward is None:
            return f"{backward}, bias only"
        shared = "" if self.feeds_forward else f", shared with {self.forward.name}"
        return f"{backward} ⊗ A {self.forward.describe()}{shared}"

    def _rows(self, layer: MatrixLayer, inputs: Tensor) -> Tensor:
        rows = layer.input_rows(inputs)
        return rows if self.bias is None else F.pad(rows, (0, 1), value=1.0)

    def _unpack(self, matrix: Tensor) -> dict[Tensor, Tensor]:
        parts = {}
        if self.bias is not None:
            matrix, parts[self.bias] = matrix[..., :-1], matrix[..., -1].flatten()
        if self.weight is not None:
            parts[self.weight] = self.layers[0].as_weight(matrix)
        return parts


@dataclass(eq=False)
class DiagonalBlock:
    """The mean squared gradient of each entry, for a parameter that has no Kronecker form."""

    parameter: Tensor
    moment: Moment

    def add(self, gradient: Tensor, weight: float | Tensor) -> None:
        self.moment.accumulate(gradient.to_dense().to(self.moment.dtype).square() * weight)

    def precondition(self, gradients: Gradients) -> dict[Tensor, Tensor]:
        if self.parameter not in gradients or self.moment.inverse is None:
            return {}
        return {self.parameter: gradients[self.parameter] * self.moment.inverse}
