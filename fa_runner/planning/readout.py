"""Where a model gives its logits, and how errors and targets are laid out there."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError, suggestion
from fa_runner.graph.dataflow import RESHAPING, SQUASHING, Dataflow, Node, nearest_weights

_SQUASHINGS: dict[str, Callable[..., Tensor]] = {
    "Softmax": F.softmax,
    "SafeSoftmax": F.softmax,
    "LogSoftmax": F.log_softmax,
    "Sigmoid": torch.sigmoid,
    "LogSigmoid": F.logsigmoid,
}


@dataclass(frozen=True)
class Readout:
    module: str  # "" is the model itself
    outputs: int
    per_position: bool  # the output is (batch, positions, outputs), as a language model's is
    squashing: Callable[..., Tensor] | None = (
        None  # all that lies between it and the model's output
    )

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor of the output's shape, with one last axis of `outputs` entries."""
        as_it_is = self.per_position or tensor.shape[1:] == (self.outputs,)
        return tensor if as_it_is else tensor.reshape(-1, self.outputs)

    def classes_last(self, tensor: Tensor) -> Tensor:
        """Cross-entropy takes its classes from axis 1 of a map, such as a segmentation's."""
        return self.rows(tensor) if self.per_position or tensor.ndim < 3 else tensor.movedim(1, -1)

    def as_returned(self, logits: Tensor) -> Tensor:
        """What the model would return with these logits, if it `gives_output`."""
        if self.squashing in (F.softmax, F.log_softmax):
            return self.squashing(logits, -1 if self.per_position else 1)
        return self.squashing(logits) if self.squashing else logits

    @property
    def gives_output(self) -> bool:
        return bool(self.squashing) or not self.module

    def real_rows(self, leading: torch.Size, mask: Tensor | None) -> Tensor | None:
        """Which rows are no padding, if the output has the mask's positions."""
        return mask if self.per_position and mask is not None and mask.shape == leading else None

    def shape_for(self, targets: Tensor) -> torch.Size:
        """The output's shape, before it is computed."""
        if targets.is_floating_point():
            return targets.shape
        if self.per_position or targets.ndim == 1:
            return torch.Size((*targets.shape, self.outputs))
        return torch.Size((len(targets), self.outputs // targets[0].numel(), *targets.shape[1:]))

    def is_labels(self, targets: Tensor) -> bool:
        return not targets.is_floating_point() and self.outputs > 1

    def takes(self, targets: Tensor, shape: torch.Size) -> bool:
        """Whether these can be the targets of an output of this shape."""
        if targets.numel() == math.prod(shape):
            return not (self.per_position and targets.ndim == 3 and targets.shape != shape)
        axis = self._class_axis(shape)
        if self.per_position and targets.ndim == 2 and targets.shape != shape[:-1]:
            return False
        return not targets.is_floating_point() and targets.numel() * shape[axis] == math.prod(shape)

    def target_rows(self, targets: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """`targets` laid out as `rows` lays out an output of this shape."""
        if not self.takes(targets, shape):
            raise RuntimeError(
                f"The targets do not fit an output of shape {tuple(shape)}: they are "
                f"{targets.dtype} of shape {tuple(targets.shape)}. Give rule.backward or "
                "rule.set_targets this batch's classes as integers, or values in that shape."
            )
        if targets.numel() != math.prod(shape):
            axis = self._class_axis(shape)
            # A label outside the classes, such as an ignore index, gives a row of zeros.
            one_hot = targets[..., None] == torch.arange(shape[axis], device=targets.device)
            targets = one_hot if axis == -1 else one_hot.movedim(-1, 1)
        return self.rows((targets if targets.shape == shape else targets.reshape(shape)).to(dtype))

    def _class_axis(self, shape: torch.Size) -> int:
        return -1 if self.per_position or len(shape) < 3 else 1


def find_readout(
    model: nn.Module, flow: Dataflow, output: str | None
) -> tuple[Readout, Node, tuple[int, ...]] | None:
    """The readout, its node, and its shape in the dry run. None if the user has to name it."""
    squashing = None if output or flow.output_shape is None else _final_squashing(flow.outputs[0])
    if squashing:
        # The gradient at a probability is not the error: use the logits before it.
        output = _last_module_output(squashing)
        if output is None:
            return None
    if output:
        names = [name for name, _ in model.named_modules()]
        if output not in names:
            raise SetupError(f"output='{output}' names no module. {suggestion(output, names)}")
        visits = flow.visits(output)
        if len(visits) != 1 or visits[0].port is None:
            raise SetupError(
                f"output='{output}' must give the model's logits once in a pass, "
                f"but gives a tensor that is used {len(visits)} times."
            )
        node = visits[0]
        shape = visits[0].port.shape
    elif flow.output_shape is None:
        return None
    else:
        node = flow.outputs[0]
        shape = flow.output_shape
    if not shape:
        return None
    last = [node] if node.layer else nearest_weights(node)
    widths = {n.width for n in last if n.layer and n.layer.channel_axis == -1}
    per_position = len(shape) > 2 and shape[-1] in widths
    outputs = shape[-1] if per_position else math.prod(shape[1:])
    function = None
    if squashing and squashing.shape == shape and _follows(flow.outputs[0], squashing, node):
        function = _SQUASHINGS[squashing.operation.partition("Backward")[0]]
    return Readout(output or "", outputs, per_position, function), node, shape


def _follows(end: Node, squashing: Node, logits: Node) -> bool:
    """Whether nothing but the squashing lies between the logits and the end."""
    while end is not logits and (end is squashing or end.port):
        end = end.inputs[0]
    return end is logits


def _final_squashing(node: Node) -> Node | None:
    while len(node.inputs) == 1 and not node.weighted:
        if node.operation in SQUASHING:
            return node
        node = node.inputs[0]
    return None


def _last_module_output(node: Node) -> str | None:
    while len(node.inputs) == 1 and not node.weighted:
        node = node.inputs[0]
        if node.port and not (node.port.at_input or node.port.call):
            return node.port.name
        if node.operation not in RESHAPING:
            break
    return None
