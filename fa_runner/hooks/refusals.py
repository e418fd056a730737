"""Gradients that a rule cannot give. Asking for one raises; a pass that never asks goes on."""

from typing import Any

import torch
from torch import Tensor

from fa_runner.layers.calls import alias


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        raise RuntimeError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        ctx.others = len(others)
        return alias(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.others


@torch.compiler.disable
def refusing(tensor: Tensor, message: str) -> Tensor:
    """The same values, through which no gradient may pass."""
    return _Refusal.apply(tensor, message) if tensor.is_floating_point() else tensor


@torch.compiler.disable
def refusing_inputs(output: Tensor, inputs: tuple[Tensor, ...], message: str) -> Tensor:
    """The same output. A backward pass from it raises if it is meant to reach these inputs."""
    if not output.is_floating_point():
        return output
    return _Tie.apply(output, *(refusing(tensor, message) for tensor in inputs))


def refuse_second_derivative(name: str) -> None:
    """Call this in a backward pass."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name}'s signal is no derivative, so the rule has no second one (create_graph=True). "
            "Compute a gradient penalty, and its backward pass, under rule.paused()."
        )
