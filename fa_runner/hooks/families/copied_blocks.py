"""A head that is made of copies of some of the model's blocks."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.graph.blocks import Piece
from fa_runner.graph.replay import Replay
from fa_runner.layers.base import Layer
from fa_runner.layers.calls import WrappedForward
from fa_runner.layers.weight_origin import FunctionalWeight
from fa_runner.torch_compat import buffers, hooks


class SharedReadout(nn.Module):
    """τ · W u + b in the output layer's place. W is that layer's own matrix, and is not trained."""

    def __init__(self, layer: Layer, outputs: int) -> None:
        super().__init__()
        self.layer = layer
        weight = layer.stored_weight
        self.scale = nn.Parameter(weight.new_ones(()))
        bias = weight.new_zeros(outputs) if layer.bias is None else layer.bias.detach().clone()
        self.bias = nn.Parameter(bias)

    def forward(self, inputs: Tensor, weight: Tensor | None = None, *_: Any) -> Tensor:
        """A weight that a function applies is given, as it is to `FunctionalWeight.run`."""
        matrix = self.layer.weight if weight is None else weight
        logits = self.layer.apply(inputs * self.scale, matrix.detach())
        positions = [1] * (-1 - self.layer.channel_axis)
        return logits + self.bias.view(-1, *positions).to(logits.dtype)


class CopiedBlocks(nn.Module):
    """Its modules and parameters have the names of those that they copy.

    It repeats the steps that the model made in these blocks, so it needs the `replay` of a batch.
    What is frozen in the model is shared with it, and is no part of the head's state.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[Piece],
        chosen: list[int],
        readout: SharedReadout | None,
        output_layer: Layer | None,
    ) -> None:
        """A `readout` stands for the `output_layer`."""
        super().__init__()
        self.replay: Replay | None = None
        self._chosen = chosen
        self._modules_of_model: list[tuple[nn.Module, nn.Module]] = []  # each with its stand-in
        self._buffer_owners: list[tuple[nn.Module, nn.Module]] = []
        self.originals: dict[Tensor, Tensor] = {}
        self._copy(model, [blocks[index] for index in chosen], output_layer if readout else None)
        if readout and output_layer:
            self.shared_readout = readout
            self._modules_of_model.append((output_layer.module, readout))

    def forward(self, activity: Tensor) -> Tensor:
        if self.replay is None:
            raise RuntimeError(
                "This head repeats the model's steps, so train the model once first."
            )
        stand_ins = self._stand_ins(self.replay)
        for index in self._chosen:
            for step in self.replay.recording.blocks[index].steps:
                if isinstance(step.callee, nn.Module) and id(step.callee) not in stand_ins:
                    raise SetupError(
                        f"For this batch the model calls a {type(step.callee).__name__} that it "
                        "did not call for the example, and of which the head has no copy."
                    )
            activity = self.replay.run(index, activity, stand_ins)
        return activity

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if self.is_shared(parameter):
                state.pop(kwargs.get("prefix", "") + name, None)
        return state

    @property
    def draws(self) -> bool:
        """Whether its next call takes random numbers."""
        assert self.replay is not None
        return any(self.replay.recording.blocks[index].draws for index in self._chosen)

    def is_shared(self, tensor: Tensor) -> bool:
        return self.originals.get(tensor) is tensor

    @torch.no_grad()
    def draw_afresh(self) -> None:
        """Shuffles each unit's weights, which keeps the scale of any initialisation."""
        for own in self.originals:
            if own.ndim > 1 and not self.is_shared(own):
                rows = own.flatten(1)
                order = torch.rand(rows.shape, device="cpu").argsort(1).to(own.device)
                own.copy_(rows.gather(1, order).view(own.shape))

    def _stand_ins(self, replay: Replay) -> dict[int, Any]:
        found: dict[int, Any] = {id(of_model): own for own, of_model in self.originals.items()}
        found |= {id(buffers(of_model)): buffers(own) for of_model, own in self._buffer_owners}
        for of_model, own in self._modules_of_model:
            found[id(of_model)] = own.run if isinstance(own, FunctionalWeight) else own
            if type(own) is type(of_model):  # a copy follows `eval()`, or a new rate of dropout
                for original, inner in zip(of_model.modules(), own.modules(), strict=True):
                    vars(inner).update(replay.recording.attributes.get(original, {}))
        return found

    def _copy(self, model: nn.Module, blocks: list[Piece], left_out: Layer | None) -> None:
        called = dict.fromkeys(step.callee for block in blocks for step in block.steps)
        parameters = {parameter for block in blocks for parameter in block.parameters()}
        if left_out:
            del called[left_out.module]
            parameters -= set(left_out.parameters())
        copies: dict[int, Any] = {id(p): p for p in model.parameters() if not p.requires_grad}
        tables = {key for block in blocks for key in block.buffer_tables}
        for name, module in model.named_modules():
            if module in called:
                self._place(name, _copy_alone(module, copies))
                self._modules_of_model.append((module, copies[id(module)]))
            for key, parameter in module.named_parameters(name, recurse=False):
                if parameter in parameters:
                    own = copy.deepcopy(parameter, copies)
                    self._place(key, own)
                    self.originals[own] = parameter
            if id(buffers(module)) in tables:
                owner = self._container(name)
                self._buffer_owners.append((module, owner))
                for key, buffer in buffers(module).items():
                    if key not in buffers(owner):
                        owner.register_buffer(key, copy.deepcopy(buffer, copies))
        for weight in called:
            if isinstance(weight, FunctionalWeight):
                plain = FunctionalWeight(weight.form, weight.origin, [], None)
                self._modules_of_model.append((weight, plain))

    def _place(self, name: str, part: nn.Module | nn.Parameter) -> None:
        path, _, key = name.rpartition(".")
        owner = self._container(path)
        if key in vars(owner) or hasattr(type(owner), key):
            raise SetupError(f"A head cannot copy a part of the model that is named '{key}'.")
        if not hasattr(owner, key):
            setattr(owner, key, part)

    def _container(self, path: str) -> nn.Module:
        if path:
            self._place(path, nn.Module())
        return self.get_submodule(path)


def _copy_alone(module: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """Its hooks, and our wrappers round `forward`, may lead to all else and are not copied."""
    with ExitStack() as restored:
        for inner in module.modules():
            copies |= {id(hook): hook for hook in hooks(inner)}
            for value in vars(inner).values():
                if isinstance(value, Tensor) and value.grad_fn:  # as `weight_norm` leaves one
                    copies[id(value)] = value.detach()
            wrapped = vars(inner).get("forward")
            if isinstance(wrapped, WrappedForward):
                restored.callback(setattr, inner, "forward", wrapped)
                del inner.forward
                if wrapped.own:
                    inner.forward = wrapped.own
        return copy.deepcopy(module, copies)
