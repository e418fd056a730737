"""The optimizer's part of a recorded step.

The tensors of a stack's runs are joined along a new first axis. Each run keeps views of them, so it
is evaluated and saved as usual. PyTorch's own optimizer then steps the joined tensors. Under
`compile` the rate has to be a tensor, so the updates are written out here.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa_runner.torch_compat import add_to_each
from fa_runner.training.recorded.graph import Unrecordable, state_of
from fa_runner.training.setup.assembly import Assembly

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
        raise Unrecordable(f"{name} is none of SGD, Adam, AdamW and RMSprop")
    for option in ("amsgrad", "centered", "dampening", "maximize"):
        if optimizer.defaults.get(option):
            raise Unrecordable(f"{name} has the option {option}")
    return _UPDATES[type(optimizer)]


def moments_of(optimizer: torch.optim.Optimizer, group: Group, parameter: Tensor) -> list[Tensor]:
    """Created as the optimizer's first step would find them, if it has made none."""
    keys = update_of(optimizer).moments(group)
    state = optimizer.state[parameter] if keys else {}
    for key in keys:
        if state.get(key) is None:
            state[key] = parameter.new_zeros(()) if key == "step" else torch.zeros_like(parameter)
    return [state[key] for key in keys]


@dataclass
class Trained:
    place: int  # in the state
    group: dict[str, Any]  # the optimizer's
    moments: list[Tensor]


class JointState:
    def __init__(self, runs: Sequence[Assembly], trained: Sequence[int]) -> None:
        self._optimizer, self._views = runs[0].optimizer, []  # type: ignore[var-annotated]
        self.update = update_of(self._optimizer)
        states = [state_of(run) for run in runs]
        groups = {p: group for group in self._optimizer.param_groups for p in group["params"]}
        self.tensors = [self._joined(alike) for alike in zip(*states, strict=True)]
        self.trained = []
        for place in trained:
            group = groups[states[0][place]]
            each = [
                moments_of(r.optimizer, group, s[place]) for r, s in zip(runs, states, strict=True)
            ]
            self.trained.append(
                Trained(place, group, list(map(self._joined, zip(*each, strict=True))))
            )
        self.with_moments = [*self.tensors, *(m for one in self.trained for m in one.moments)]

    def steps(self) -> int:
        """How many the optimizer has made, if it counts them."""
        first = self.trained[0]
        return int(first.moments[0].max()) if "step" in self.update.moments(first.group) else 0

    def optimizer(self, rates: Sequence[float]) -> "JointOptimizer":
        return JointOptimizer(self, self._optimizer, rates)

    def release(self) -> None:
        """Gives each run tensors of its own again, laid out as they were."""
        for tensor, strides in self._views:
            tensor.data = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.data)
        self._views = []

    def _joined(self, alike: Sequence[Tensor]) -> Tensor:
        if len(alike) == 1:
            return alike[0].detach()
        joint = torch.stack([tensor.detach() for tensor in alike]).contiguous()
        for tensor, view in zip(alike, joint, strict=True):
            self._views.append((tensor, tensor.stride()))
            tensor.data = view
        return joint


class JointOptimizer:
    """PyTorch's own fused kernels, with one call for each stretch of runs that share a rate."""

    def __init__(
        self, state: JointState, own: torch.optim.Optimizer, rates: Sequence[float]
    ) -> None:
        sizes = [len(list(same)) for _, same in itertools.groupby(rates)]
        self._sizes, self._firsts = sizes, [0, *itertools.accumulate(sizes[:-1])]
        self._parameters = [state.tensors[one.place].split(sizes) for one in state.trained]
        self._steps = [
            one.moments[0] for one in state.trained if "step" in state.update.moments(one.group)
        ]
        groups: dict[tuple[int, int], dict[str, Any]] = {}
        moments: dict[Tensor, dict[str, Tensor]] = {}
        for one, stretches in zip(state.trained, self._parameters, strict=True):
            keys = state.update.moments(one.group)
            for first, parameter in zip(self._firsts, stretches, strict=True):
                blank = one.group | {"params": [], "run": first}
                groups.setdefault((first, id(one.group)), blank)["params"].append(parameter)
                moments[parameter] = {
                    key: joint[first].clone() if key == "step" else joint[first:][: len(parameter)]
                    for key, joint in zip(keys, one.moments, strict=True)
                }
        self._inner = type(own)(list(groups.values()))  # type: ignore[call-arg]
        self._inner.state.update(moments)

    def step(self, gradients: Sequence[Tensor], rates: Sequence[float]) -> None:
        for stretches, gradient in zip(self._parameters, gradients, strict=True):
            # The fused kernels take for granted that it lies in memory as its parameter does.
            gradient = gradient.contiguous()
            parts = gradient.split(self._sizes) if len(stretches) > 1 else (gradient,)
            for parameter, part in zip(stretches, parts, strict=True):
                parameter.grad = part
        for group in self._inner.param_groups:
            group["lr"] = rates[group["run"]] * group.get("lr_scale", 1)
        self._inner.step()
        if self._steps:
            add_to_each(self._steps, 1)
