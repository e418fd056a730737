"""Muon (Jordan et al. 2024) for hidden weights, with AdamW for everything else.

`torch.optim.Muon` takes only 2-D parameters, and no others beside them.
"""

import math
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.AdamW):
    """Groups with `orthogonalize=True` step along their momentum's nearest orthogonal matrix.

    The step is scaled to AdamW's usual size (Liu et al. 2025), so that one rate serves both.
    """

    orthogonalizes = True

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, fused=fused)
        self._momentum = momentum

    def _init_group(self, group: dict[str, Any], *lists: Any) -> bool:
        """AdamW's step asks here what to update in a group; a Muon group updates itself."""
        if not group.get("orthogonalize"):
            return super()._init_group(group, *lists)
        with torch.no_grad():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_matrix(parameter, parameter.grad, group)
        return False

    def _step_matrix(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state.update(step=torch.zeros(()), velocity=torch.zeros_like(parameter))
        state["velocity"].lerp_(gradient, 1 - self._momentum)
        direction = orthogonalized(gradient.lerp(state["velocity"], self._momentum).flatten(1))
        size = 0.2 * math.sqrt(max(direction.shape))
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(direction.reshape(parameter.shape), alpha=-group["lr"] * size)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values to about 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    result = (matrix / matrix.norm().clamp(min=1e-20)).contiguous()
    if result.is_cuda:  # most CPUs only emulate bf16, and slowly
        result = result.bfloat16()
    for _ in range(5):
        gram = result @ result.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        result = torch.addmm(result, polynomial, result, beta=3.4445)
    return result.to(matrix.dtype)
