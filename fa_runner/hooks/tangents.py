"""Making a forward-mode pass of a rule's own cheap and possible."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_runner.layers.base import Layer
from fa_runner.layers.cells import ExposedCell
from fa_runner.layers.exposed import ExposedForward
from fa_runner.layers.recurrent import ExposedRecurrence
from fa_runner.layers.scope import Visit
from fa_runner.planning.plan import Plan


def fused_recurrences(model: nn.Module, plan: Plan) -> list[ExposedForward]:
    """Those that keep PyTorch's kernels in training, each with the same arithmetic in steps."""
    opened = {p for layer in plan.detached_layers() for p in layer.weight_parameters()}
    return [
        ExposedRecurrence(name, m) if isinstance(m, nn.RNNBase) else ExposedCell(name, m)
        for name, m in model.named_modules()
        if isinstance(m, nn.RNNBase | nn.RNNCellBase) and opened.isdisjoint(m.parameters())
    ]


@contextmanager
def carrying_tangents(layers: Sequence[Layer], fused: Sequence[ExposedForward]) -> Iterator[None]:
    """Left to itself, PyTorch also multiplies each input by its weight's tangent, which is zero."""
    tangents: list[Tensor | None] = []

    def take(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        value, tangent = forward_ad.unpack_dual(args[0]) if args else (None, None)
        tangents.append(tangent)
        return args if tangent is None else (value, *args[1:])

    def give(layer: Layer, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if (tangent := tangents.pop()) is None:
            return output
        return forward_ad.make_dual(output, layer.apply(tangent, layer.weight.detach()))

    with ExitStack() as stack:
        # The fused kernels of attention and recurrence have no forward-mode derivative.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for exposure in fused:
            stack.callback(Visit(exposure.module, exposure.in_steps).remove)
        for layer in layers:
            if type(module := layer.module) in (nn.Linear, nn.Conv2d):
                stack.enter_context(module.register_forward_pre_hook(take))
                stack.enter_context(
                    module.register_forward_hook(partial(give, layer), prepend=True)
                )
        yield
