"""Muon (Jordan et al. 2024) for hidden weights, with AdamW for everything else.

`torch.optim.Muon` takes only 2-D parameters, and no others beside them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class Muon(torch.optim.AdamW):
    """Groups with `orthogonalize=True` step along their momentum's nearest orthogonal matrix.

    The step is scaled to AdamW's usual size (Liu et al. 2025), so that one rate serves both.
    `conv_only` leaves linear layers to AdamW, since a wide one costs more than the rest of a step.
    """

    orthogonalizes = True

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        fused: bool | None = None,
        conv_only: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, fused=fused)
        self._momentum = momentum
        self._least_axes = 3 if conv_only else 0

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            others = []
            for parameter in stepped:
                axes = parameter.ndim - group.get("stacked", False)  # a stack's first is its runs
                if group.get("orthogonalize") and axes >= self._least_axes:
                    self._step_matrix(parameter, parameter.grad, group)
                else:
                    others.append(parameter)
            self._step_others(others, group)
        return loss

    def _step_others(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                step = torch.zeros((), device=parameter.device if group["fused"] else "cpu")
                moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                self.state[parameter].update(step=step, **moments)
        means, squares, steps = (
            [self.state[parameter][key] for parameter in parameters]
            for key in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients = [parameter.grad for parameter in parameters]
        (beta1, beta2) = group["betas"]
        shared = {
            k: group[k] for k in ("fused", "amsgrad", "lr", "weight_decay", "eps", "maximize")
        }
        adamw(parameters, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **shared)

    def _step_matrix(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state.update(step=torch.zeros(()), velocity=torch.zeros_like(parameter))
        state["velocity"].lerp_(gradient, 1 - self._momentum)
        ahead = gradient.lerp(state["velocity"], self._momentum)
        direction = orthogonalized(ahead.flatten(1 + group.get("stacked", False)))
        size = 0.2 * math.sqrt(max(direction.shape[-2:]))
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(direction.reshape(parameter.shape), alpha=-group["lr"] * size)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values to about 1. Also for a batch."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalized(matrix.mT).mT
    multiply_add = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    result = (matrix / matrix.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-20)).contiguous()
    if result.is_cuda:  # most CPUs only emulate bf16, and slowly
        result = result.bfloat16()
    for _ in range(5):
        gram = result @ result.mT
        polynomial = multiply_add(gram, gram, gram, beta=-4.775, alpha=2.0315)
        result = multiply_add(result, polynomial, result, beta=3.4445)
    return result.to(matrix.dtype)
