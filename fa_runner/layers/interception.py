"""Sending the weights that functions apply through their stand-ins, while a model runs."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_runner.errors import listing
from fa_runner.layers.advice import accept_backprop
from fa_runner.layers.origins import Origin, Origins, Root
from fa_runner.layers.products import Product, weighted_products
from fa_runner.layers.scope import Visit, is_watched
from fa_runner.layers.stand_in import StandIn
from fa_runner.torch_compat import checkpoint_in_force, function_modes, in_export


@dataclass
class Host:
    """A module inside whose `forward` weights are computed and applied."""

    stand_ins: list[StandIn] = field(default_factory=list)
    roots: dict[Root, Origin] = field(default_factory=dict)


class Interception:
    """The dry run fills it in. Only the hosts pay for looking at every call of a function."""

    def __init__(self) -> None:
        self.hosts: dict[nn.Module, Host] = {}
        self.sharers: list[nn.Module] = []  # layers of their own that hold a stand-in's parameter
        self._stand_ins: dict[str, list[tuple[StandIn, torch.Size]]] = {}  # by parameter
        self._visits: list[Visit] = []

    def add(self, stand_in: StandIn, shape: torch.Size) -> None:
        for name in stand_in.origin.parameters:
            self._stand_ins.setdefault(name, []).append((stand_in, shape))

    def find(self, product: Product, origin: Origin, exactly: bool = False) -> StandIn | None:
        """Out of training a weight may lack a part, such as the scale of its noise."""
        wanted = product.form, origin.part, product.weight.shape
        fitting = [
            stand_in
            for stand_in, shape in self._stand_ins.get(min(origin.parameters), ())
            if (stand_in.form, stand_in.origin.part, shape) == wanted
            and origin.parameters <= stand_in.origin.parameters
        ]
        same = [stand_in for stand_in in fitting if stand_in.origin.parameters == origin.parameters]
        found = same if same or exactly else fitting
        return found[0] if len(found) == 1 else None

    def knows(self, parameters: Iterable[str]) -> bool:
        return any(name in self._stand_ins for name in parameters)

    def install(self) -> None:
        self._visits = [Visit(m, partial(self._host, host)) for m, host in self.hosts.items()]
        self._visits += [Visit(module, self._share) for module in self.sharers]

    def remove(self) -> None:
        while self._visits:
            self._visits.pop().remove()

    def _host(self, host: Host, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not in_export() and any(map(is_watched, host.stand_ins)):
            return self._intercepting(host, partial(forward, *args, **kwargs))
        return forward(*args, **kwargs)

    @torch.compiler.disable
    def _intercepting(self, host: Host, call: Callable[[], Any]) -> Any:
        active = self._active_mode()
        mode = active or _Mode(self)
        for root, origin in host.roots.items():
            mode.origins.plant(getattr(*root, None), origin)
        outer, mode.checkpoint = mode.checkpoint, checkpoint_in_force()
        try:
            with nullcontext() if active else mode:
                return call()
        finally:
            mode.checkpoint = outer

    def _share(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Its own hooks see this call, which must not count twice."""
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
        self.interception, self.origins, self.muted = interception, Origins(), False
        self.checkpoint: object = None  # as the innermost host was entered

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.muted:
            return func(*args, **kwargs)
        for product, origin, sure in weighted_products(func, args, kwargs, self.origins):
            stand_in = self.interception.find(product, origin)
            if stand_in and sure and checkpoint_in_force() != self.checkpoint:
                raise RuntimeError(
                    f"A checkpointed function applies {listing(sorted(origin.parameters))}, and "
                    "the rule cannot see it when it runs again. Checkpoint the whole module."
                )
            if not torch.is_grad_enabled():
                break
            if stand_in and (sure or stand_in.takes_constants):
                return through(stand_in, product, self.origins)
            if sure and product.inputs.requires_grad and self.interception.knows(origin.parameters):
                names = sorted(origin.parameters)
                raise RuntimeError(
                    f"This pass applies {listing(names)} in a way that the example did not, so "
                    f"backprop would pass through. {accept_backprop(names)}."
                )
        result = func(*args, **kwargs)
        self.origins.follow(func, args, kwargs, result)
        return result


def through(stand_in: StandIn, product: Product, origins: Origins) -> Tensor:
    stand_in.route = product.route
    operands = product.weight, product.bias, origins.of(product.bias)
    return product.laid_out(lambda inputs: stand_in.run(inputs, *operands))
