"""The optimizer of a recorded step, and the weights of a stack.

The runs' tensors are joined along a new first axis. Each run keeps views of them, so it is saved as
usual. A copy of the first run's optimizer then steps the joined tensors.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_runner.torch_compat import fused_adam
from fa_runner.training.muon import Muon
from fa_runner.training.recorded.check import Unrecordable
from fa_runner.training.recorded.graph import state_of
from fa_runner.training.step import Step

# All but Muon treat each number on its own, and Muon is told of the runs' axis.
_STACKABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, Muon)


def require_stackable(optimizer: torch.optim.Optimizer) -> None:
    if type(optimizer) not in _STACKABLE:
        name = type(optimizer).__name__
        raise Unrecordable(f"{name} is none of SGD, Adam, AdamW, RMSprop and Muon")


def take_step(optimizer: torch.optim.Optimizer) -> None:
    """On a small network, Adam's `step` takes longer in Python than in its kernel.

    It also calls the rule's hooks, whose work a recorded step has already done.
    """
    groups = optimizer.param_groups
    state = optimizer.state
    stepped = [[p for p in group["params"] if p.grad is not None] for group in groups]
    if not (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and all(group["fused"] and not group["amsgrad"] for group in groups)
        and all(weight.is_cpu and state.get(weight) for weights in stepped for weight in weights)
    ):
        optimizer.step()
        return
    for group, weights in zip(groups, stepped, strict=True):
        if weights:
            fused_adam(group, weights, [state[weight] for weight in weights])


class JointOptimizer:
    """Each stretch of runs that share a rate is one parameter to PyTorch's fused kernels."""

    def __init__(self, steps: Sequence[Step], trained: Sequence[int]) -> None:
        """`trained` are the places in `state_of` of the tensors that get a gradient."""
        self._own = [step.parts.optimizer for step in steps]
        states = [state_of(step.parts) for step in steps]
        self._strides = {tensor: tensor.stride() for state in states for tensor in state}
        self.tensors = [_joined(alike) for alike in zip(*states, strict=True)]
        self._sizes = [len(list(same)) for _, same in itertools.groupby(s.lr for s in steps)]
        bounds = itertools.pairwise([0, *itertools.accumulate(self._sizes)])
        stretches = [range(*ends) for ends in bounds]
        self._parameters = [self.tensors[place].split(self._sizes) for place in trained]
        # By joined parameter: each of its runs' optimizer, and that run's own weight.
        self._members: dict[Tensor, list[tuple[torch.optim.Optimizer, Tensor]]] = {}
        group_of = {p: g for own in self._own for g in own.param_groups for p in g["params"]}
        groups: dict[tuple[int, int], dict[str, Any]] = {}
        for place, parameters in zip(trained, self._parameters, strict=True):
            for runs, parameter in zip(stretches, parameters, strict=True):
                group = group_of[states[runs[0]][place]]  # its factor may depend on the rate
                blank = group | {"params": [], "first_run": runs[0], "stacked": True}
                groups.setdefault((runs[0], id(group)), blank)["params"].append(parameter)
                self._members[parameter] = [(self._own[run], states[run][place]) for run in runs]
        self._inner: Any = object.__new__(type(self._own[0]))
        vars(self._inner).update(vars(self._own[0]))
        self._inner.param_groups = list(groups.values())
        self._inner.state = defaultdict(dict)
        for parameter, members in self._members.items():
            each = [optimizer.state.get(weight, {}) for optimizer, weight in members]
            for key, value in (item for item in each[0].items() if item[1] is not None):
                joined = value.clone() if key == "step" else torch.stack([it[key] for it in each])
                self._inner.state[parameter][key] = joined.contiguous()

    def step(self, gradients: Sequence[Tensor], rates: Sequence[float]) -> None:
        for stretches, gradient in zip(self._parameters, gradients, strict=True):
            # The fused kernels take for granted that it lies in memory as its parameter does.
            gradient = gradient.contiguous()
            parts = gradient.split(self._sizes) if len(stretches) > 1 else (gradient,)
            for parameter, part in zip(stretches, parts, strict=True):
                parameter.grad = part
        for group in self._inner.param_groups:
            group["lr"] = rates[group["first_run"]] * group.get("lr_scale", 1)
        take_step(self._inner)

    def share_moments(self) -> None:
        """Gives each run's own optimizer views of its part of the state."""
        for parameter, state in self._inner.state.items():
            for index, (optimizer, weight) in enumerate(self._members[parameter] if state else ()):
                optimizer.state[weight] = {
                    key: value.clone() if key == "step" else value[index]
                    for key, value in state.items()
                }

    def release(self) -> None:
        """Gives each run tensors of its own again, laid out as they were."""
        self.share_moments()
        for state in (state for optimizer in self._own for state in optimizer.state.values()):
            state |= {key: value.clone() for key, value in state.items()}
        for tensor, strides in self._strides.items():
            tensor.data = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.data)


def _joined(alike: Sequence[Tensor]) -> Tensor:
    joint = torch.stack([tensor.detach() for tensor in alike]).contiguous()
    for tensor, view in zip(alike, joint, strict=True):
        tensor.data = view
    return joint
