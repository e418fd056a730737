"""Catching the functions that apply a weight, so that a rule's hooks can act on them.

In `x @ self.w.T` no module runs, so nothing can be hooked. The dry run makes a `FunctionalWeight`
module for w, and notes the module whose `forward` has the product. While that `forward` runs,
a `TorchFunctionMode` sees each torch call, knows w again by the parameters that it comes from, and
computes the product by calling the `FunctionalWeight`. The rest of the model runs at full speed.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_runner.errors import accept_backprop, listing
from fa_runner.layers.calls import ForwardWrap, is_watched
from fa_runner.layers.functional.products import Product, weighted_products
from fa_runner.layers.weight_origin import FunctionalWeight, Root, WeightOrigin, WeightOrigins
from fa_runner.torch_compat import checkpoint_in_force, function_modes, in_export


@dataclass
class Enclosure:
    """A module inside whose `forward` weights are computed and applied."""

    functionals: list[FunctionalWeight] = field(default_factory=list)
    roots: dict[Root, WeightOrigin] = field(default_factory=dict)


class Interception:
    """The functional weights that the dry run has found, and the modules that apply them."""

    def __init__(self) -> None:
        self.enclosures: dict[nn.Module, Enclosure] = {}
        self.sharers: list[nn.Module] = []  # layers of their own that hold a stand-in's parameter
        self._functionals: dict[str, list[tuple[FunctionalWeight, torch.Size]]] = {}  # by parameter
        self._visits: list[ForwardWrap] = []
        self.recorder: Callable[..., Tensor] | None = None  # is given each weight to run, if set

    def add(self, functional: FunctionalWeight, shape: torch.Size) -> None:
        for name in functional.origin.parameters:
            self._functionals.setdefault(name, []).append((functional, shape))

    def find(
        self, product: Product, origin: WeightOrigin, exactly: bool = False
    ) -> FunctionalWeight | None:
        """The module for this product. In evaluation a weight may lack a part, such as noise."""
        wanted = product.form, origin.part, product.weight.shape
        fitting = [
            functional
            for functional, shape in self._functionals.get(min(origin.parameters), ())
            if (functional.form, functional.origin.part, shape) == wanted
            and origin.parameters <= functional.origin.parameters
        ]
        same = [it for it in fitting if it.origin.parameters == origin.parameters]
        found = same if same or exactly else fitting
        return found[0] if len(found) == 1 else None

    def knows(self, parameters: Iterable[str]) -> bool:
        return any(name in self._functionals for name in parameters)

    def apply(self, weight: FunctionalWeight, product: Product, origins: WeightOrigins) -> Tensor:
        """Computes the product by a call of the weight's module, whose hooks then see it."""
        weight.route = product.route
        operands = product.weight, product.bias, origins.of(product.bias)
        run = partial(self.recorder, weight) if self.recorder else weight.run
        return product.laid_out(lambda inputs: run(inputs, *operands))

    def install(self) -> None:
        self._visits = [
            ForwardWrap(m, partial(self._enclosure, enclosure))
            for m, enclosure in self.enclosures.items()
        ]
        self._visits += [ForwardWrap(module, self._share) for module in self.sharers]

    def remove(self) -> None:
        while self._visits:
            self._visits.pop().remove()

    def _enclosure(
        self, enclosure: Enclosure, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if (
            torch.is_grad_enabled()
            and not in_export()
            and any(map(is_watched, enclosure.functionals))
        ):
            return self._intercepting(enclosure, partial(forward, *args, **kwargs))
        return forward(*args, **kwargs)

    @torch.compiler.disable
    def _intercepting(self, enclosure: Enclosure, call: Callable[[], Any]) -> Any:
        active = self._active_mode()
        mode = active or _Mode(self)
        for root, origin in enclosure.roots.items():
            mode.origins.assign(getattr(*root, None), origin)
        outer = mode.checkpoint
        mode.checkpoint = checkpoint_in_force()
        try:
            with nullcontext() if active else mode:
                return call()
        finally:
            mode.checkpoint = outer

    def _share(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a real layer that shares a functional weight, without intercepting its product."""
        mode = None if torch.compiler.is_compiling() else self._active_mode()
        if mode is None:
            return forward(*args, **kwargs)
        mode.muted = True
        try:
            return forward(*args, **kwargs)
        finally:
            mode.muted = False

    def _active_mode(self) -> "_Mode | None":
        modes = (mode for mode in function_modes() if isinstance(mode, _Mode))
        return next((mode for mode in modes if mode.interception is self), None)


class _Mode(TorchFunctionMode):
    def __init__(self, interception: Interception) -> None:
        super().__init__()
        self.interception = interception
        self.origins = WeightOrigins()
        self.muted = False
        self.checkpoint: object = None  # as the innermost enclosure was entered

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.muted:
            return func(*args, **kwargs)
        for product, origin, sure in weighted_products(func, args, kwargs, self.origins):
            functional = self.interception.find(product, origin)
            if functional and sure and checkpoint_in_force() != self.checkpoint:
                raise RuntimeError(
                    f"A checkpointed function applies {listing(sorted(origin.parameters))}, and "
                    "the rule cannot see it when it runs again. Checkpoint the whole module."
                )
            if not torch.is_grad_enabled():
                break
            if functional and (sure or functional.takes_constants):
                return self.interception.apply(functional, product, self.origins)
            if sure and product.inputs.requires_grad and self.interception.knows(origin.parameters):
                names = sorted(origin.parameters)
                raise RuntimeError(
                    f"This pass applies {listing(names)} in a way that the example did not, so "
                    f"backprop would pass through. {accept_backprop(names)}."
                )
        result = func(*args, **kwargs)
        self.origins.follow(func, args, kwargs, result)
        return result
