"""Checkpointed backprop for a model whose blocks are no modules.

The forward pass is recorded as pieces (`graph/blocks.py`), and saves nothing for autograd. Each
piece is then one node, which runs it again when its gradient arrives.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fa_runner.errors import SetupError
from fa_runner.graph.blocks import Cutter, Piece, Uncuttable, smallest_modules
from fa_runner.graph.dataflow import Port
from fa_runner.hooks.context import Context
from fa_runner.layers import calls
from fa_runner.torch_compat import buffers, in_export, in_transform, version

Buffers = dict[int, dict[str, Any]]  # by the id of a module's table


class RecomputedPieces:
    def __init__(self, context: Context, cuts: list[Port]) -> None:
        self._model = context.model
        self._flow = context.plan.flow
        self._checks = context.checks
        self._cuts = cuts
        self._whole = smallest_modules(self._model, context.plan.layers, cuts)

    def install(self) -> list[Any]:
        return [calls.ForwardWrap(self._model, self._at_call, innermost=True)]

    def _at_call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or in_transform() or in_export():
            return forward(*args, **kwargs)
        try:
            return self._recorded(lambda given: forward(*given[0], **given[1]), (args, kwargs))
        except Uncuttable as cause:
            name = type(self._model).__name__
            raise SetupError(
                f"checkpoint cannot cut {name} into blocks, because {cause}."
            ) from None

    @torch.compiler.disable
    def _recorded(self, forward: Callable[[Any], Any], arguments: Any) -> Any:
        before = {id(buffers(module)): _cloned(buffers(module)) for module in self._model.modules()}
        with _attributes_unchanged(self._model), saved_tensors_hooks(_forget, _refuse_side_path):
            pieces = Cutter(self._model, self._flow, self._whole).cut(
                arguments, self._cuts, forward
            )
        if pieces[-1].obstacle:
            raise Uncuttable(pieces[-1].obstacle)
        inputs = list(calls.tensors_in(arguments))
        kind = next(self._model.parameters()).device.type
        dtype = torch.get_autocast_dtype(kind)
        autocast = partial(torch.autocast, kind, dtype, torch.is_autocast_enabled(kind), False)
        for piece, following in itertools.pairwise(pieces):
            if following.changes_input:
                raise Uncuttable(f"'{piece.name}' is changed in place. Write x = x + y for x += y")
            (output,) = following.inputs.values()
            again = partial(self._checked, partial(_run_again, piece, before, autocast), output)
            weights = [weight for weight in piece.parameters() if weight.requires_grad]
            inputs = [_Recomputed.apply(again, [output], weights, *inputs, *weights)]
        return _run_again(pieces[-1], before, autocast, inputs)

    def _checked(self, run: Callable[..., Tensor], first: Tensor, inputs: list[Tensor]) -> Tensor:
        """A module may count its calls or draw in Python, which is not put back."""
        output = run([tensor.view_as(tensor) for tensor in inputs])  # hooks may refuse a leaf
        with torch.no_grad():
            slack = max(1e-3, 4 * torch.finfo(first.dtype).eps) * first.norm()
            differs = (output - first).norm() > slack
        self._checks.require(
            ~differs,
            "Under checkpoint, a block gave other values when run again. One of its modules keeps "
            "a state between calls, as a spiking layer does, or draws noise in Python. Pass that "
            "state as an argument and draw with torch, or turn checkpoint off.",
        )
        return output


class _Recomputed(torch.autograd.Function):
    """The tensors are a piece's inputs and then its weights. Its known output comes in a list."""

    @staticmethod
    def forward(
        ctx: Any, again: Any, output: list[Tensor], weights: list[nn.Parameter], *tensors: Tensor
    ) -> Tensor:
        ctx.again = again
        ctx.weights = weights
        ctx.save_for_backward(*tensors[: len(tensors) - len(weights)])
        return output[0].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [it.detach().requires_grad_(it.requires_grad) for it in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.again(inputs)
        tensors = [*inputs, *ctx.weights]
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        found = iter(torch.autograd.grad(output, wanted, gradient, allow_unused=True))
        return None, None, None, *(next(found) if it.requires_grad else None for it in tensors)


def _run_again(piece: Piece, before: Buffers, autocast: Any, inputs: list[Tensor]) -> Any:
    """With the buffers and the dropout masks of its first run, and with no effect on them."""
    with ExitStack() as restored:
        restored.enter_context(autocast())
        for key, table in piece.buffer_tables.items():
            restored.callback(table.update, dict(table))
            table.update(_cloned(before[key]))
        restored.enter_context(piece.drawing_as_recorded())
        return piece(inputs)


def _cloned(table: dict[str, Any]) -> dict[str, Any]:
    return {name: None if it is None else it.clone() for name, it in table.items()}


@contextmanager
def _attributes_unchanged(model: nn.Module) -> Iterator[None]:
    """A piece that runs again would repeat a change to a tensor that is no buffer."""
    held = [
        (name, value, version(value))
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    ]
    yield
    for name, tensor, before in held:
        if version(tensor) != before:
            raise Uncuttable(
                f"it changes self.{name} in place. Put each layer and what follows it into a "
                "module of their own"
            )


def _forget(_: Tensor) -> None:
    return None


def _refuse_side_path(_: None) -> NoReturn:
    raise SetupError(
        "Under checkpoint, the loss can use only what this model returns. It has used a tensor "
        "that the model or a hook has kept."
    )
