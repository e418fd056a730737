"""The optimizers' updates with the rate as a tensor, on the state that PyTorch's own keep."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa_runner.training.traced.graphs import Untraceable

Group = Mapping[str, Any]
Rates = tuple[Tensor, ...]  # the learning rate, then the optimizer's corrections


@dataclass(frozen=True)
class Update:
    moments: Callable[[Group], list[str]]  # the keys of a parameter's state
    apply: Callable[..., None]  # (group, rates, parameter, gradient, *moments), in place
    corrections: Callable[[Group, int], list[float]] = lambda group, step: []


def _decayed(group: Group, parameter: Tensor, gradient: Tensor) -> Tensor:
    return gradient + group["weight_decay"] * parameter if group["weight_decay"] else gradient


def _sgd(
    group: Group, rates: Rates, parameter: Tensor, gradient: Tensor, *velocity: Tensor
) -> None:
    direction = gradient = _decayed(group, parameter, gradient)
    if velocity:
        direction = velocity[0].mul_(group["momentum"]).add_(gradient)
        direction = gradient + group["momentum"] * direction if group["nesterov"] else direction
    parameter.sub_(rates[0] * direction)


def _adam(group: Group, rates: Rates, parameter: Tensor, gradient: Tensor, *state: Tensor) -> None:
    (step, mean, square), (beta1, beta2) = state, group["betas"]
    if group["decoupled_weight_decay"]:
        parameter.mul_(1 - rates[0] * group["weight_decay"])
    else:
        gradient = _decayed(group, parameter, gradient)
    step.add_(1)
    mean.add_((gradient - mean) * (1 - beta1))
    square.mul_(beta2).add_(gradient.square() * (1 - beta2))
    parameter.sub_(rates[0] * rates[1] * mean / (square.sqrt() * rates[2] + group["eps"]))


def _adams_corrections(group: Group, step: int) -> list[float]:
    """On the host, since a fused kernel would raise these powers once for every weight."""
    beta1, beta2 = group["betas"]
    return [1 / (1 - beta1**step), (1 - beta2**step) ** -0.5]


def _rmsprop(
    group: Group, rates: Rates, parameter: Tensor, gradient: Tensor, *state: Tensor
) -> None:
    (step, square, *velocity), gradient = state, _decayed(group, parameter, gradient)
    step.add_(1)
    square.mul_(group["alpha"]).add_(gradient.square() * (1 - group["alpha"]))
    direction = gradient / (square.sqrt() + group["eps"])
    if velocity:
        direction = velocity[0].mul_(group["momentum"]).add_(direction)
    parameter.sub_(rates[0] * direction)


def _velocity(group: Group) -> list[str]:
    return ["momentum_buffer"] if group["momentum"] else []


_ADAM = Update(lambda group: ["step", "exp_avg", "exp_avg_sq"], _adam, _adams_corrections)
_UPDATES = {
    torch.optim.SGD: Update(_velocity, _sgd),
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.RMSprop: Update(lambda group: ["step", "square_avg", *_velocity(group)], _rmsprop),
}


def update_of(optimizer: torch.optim.Optimizer) -> Update:
    name = type(optimizer).__name__
    if type(optimizer) not in _UPDATES:
        raise Untraceable(f"{name} is none of SGD, Adam, AdamW and RMSprop")
    for option in ("amsgrad", "centered", "dampening", "maximize"):
        if optimizer.defaults.get(option):
            raise Untraceable(f"{name} has the option {option}")
    return _UPDATES[type(optimizer)]


def moments_of(optimizer: torch.optim.Optimizer, group: Group, parameter: Tensor) -> list[Tensor]:
    """Created as the optimizer's first step would find them, if it has made none."""
    keys = update_of(optimizer).moments(group)
    state = optimizer.state[parameter] if keys else {}
    for key in keys:
        if state.get(key) is None:
            state[key] = parameter.new_zeros(()) if key == "step" else torch.zeros_like(parameter)
    return [state[key] for key in keys]
