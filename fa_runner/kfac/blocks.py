"""The blocks of the approximate curvature. Each preconditions the gradients of its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.kfac.factor import Factor, Moment
from fa_runner.layers.base import MatrixLayer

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
                rows, own = rows[:, real[part]], None if own is None else own[real[part]]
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
        a, g = self.forward, self.backward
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
