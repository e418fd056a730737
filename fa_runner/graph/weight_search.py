"""Finding, while the dry run goes on, the weights that functions apply."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner import torch_compat
from fa_runner.layers.base import Layer
from fa_runner.layers.calls import tensors_in
from fa_runner.layers.interception import Host, Interception, through
from fa_runner.layers.origins import Frame, Origin, Origins, Root, common_start
from fa_runner.layers.products import Product, weighted_products
from fa_runner.layers.stand_in import StandIn


class WeightSearch:
    """`left` are the parameters to leave to autograd.

    A product of two of the model's own tensors is taken for a step in computing a weight, unless
    it has a parameter in `applied`.
    """

    def __init__(
        self,
        model: nn.Module,
        left: Collection[str],
        applied: Collection[str],
        on_layer: Callable[[Layer, str], None],
    ) -> None:
        self.origins, self.interception = Origins(), Interception()
        self.layers: list[Layer] = []
        self.passed_over: set[str] = set()
        self._model, self._left, self._applied, self._on_layer = model, left, applied, on_layer
        self._named = dict(model.named_parameters())
        self._homes: dict[str, Root] = {}
        self._roots: dict[Root, Origin] = {}
        for prefix, module in model.named_modules():
            for attribute, value in _attributes(module).items():
                name = f"{prefix}.{attribute}".lstrip(".")
                if name in self._named:
                    self._homes[name] = module, attribute
                if self.origins.of(value) is None:
                    names = frozenset([name] if name in self._named else [])
                    self._plant((module, attribute), value, Origin(names))

    def enter(self, module: nn.Module) -> None:
        """A hook may have computed the module's weight, and left it in an attribute."""
        for attribute, value in vars(module).items():
            origin = self.origins.of(value)
            if origin and not origin.is_root:
                self._plant((module, attribute), value, Origin(origin.parameters, origin.part))

    def intercept(
        self, func: Any, args: Any, kwargs: Any, stack: tuple[Frame, ...]
    ) -> Tensor | None:
        for product, origin, sure in weighted_products(func, args, kwargs, self.origins):
            names = self._by_size(origin.parameters)
            if not (product.weight.requires_grad and torch.is_grad_enabled()):
                continue
            if names[0] in self._left:
                continue
            if not sure and names[0] not in self._applied:
                self.passed_over.add(names[0])
                continue
            found = self.interception.find(product, origin, exactly=True)
            stand_in = found or self._add(product, origin, names)
            stand_in.computed |= product.weight is not self._named[names[0]]
            stand_in.takes_constants |= not sure
            self._host(stand_in, [origin, self.origins.of(product.bias)], stack)
            return through(stand_in, product, self.origins)
        return None

    def finish(self, native: list[Layer]) -> None:
        """Tell apart the weights that have one name."""
        weights = dict.fromkeys((ly.name, ly.weight_identity) for ly in self.layers)
        counts, numbers = Counter(name for name, _ in weights), Counter[str]()
        for name, identity in weights:
            for layer in self.layers:
                if counts[name] > 1 and (layer.name, layer.weight_identity) == (name, identity):
                    layer.name = f"{name}.{numbers[name]}"
            numbers[name] += 1
        reached = {parameter for layer in self.layers for parameter in layer.weight_parameters()}
        self.interception.sharers = [layer.module for layer in native if layer.weight in reached]

    def _add(self, product: Product, origin: Origin, names: list[str]) -> StandIn:
        bias, bias_origin = None, self.origins.of(product.bias)
        if isinstance(product.bias, nn.Parameter) and bias_origin and product.bias.ndim == 1:
            (name,) = bias_origin.parameters
            bias = name, self._homes[name]
        sources = [self._homes[name] for name in names]
        stand_in = StandIn(product.form, Origin(origin.parameters, origin.part), sources, bias)
        stand_in.computed = product.weight is not self._named[names[0]]
        stand_in.remember(product.weight)
        layer = product.form.layer(_layer_name(names), stand_in)
        layer.native = False
        self.layers.append(layer)
        self.interception.add(stand_in, product.weight.shape)
        self._on_layer(layer, names[0])
        return stand_in

    def _host(
        self, stand_in: StandIn, origins: list[Origin | None], stack: tuple[Frame, ...]
    ) -> None:
        weight, bias = origins
        assert weight is not None
        name, _ = common_start([stack, weight.within])[-1]
        host = self.interception.hosts.setdefault(self._model.get_submodule(name), Host())
        if stand_in not in host.stand_ins:
            host.stand_ins.append(stand_in)
        host.roots |= {r: self._roots[r] for r in (*weight.roots, *(bias.roots if bias else ()))}

    def _plant(self, root: Root, value: Any, origin: Origin) -> None:
        self._roots[root] = origin
        self.origins.plant(value, replace(origin, roots=frozenset([root])))

    def _by_size(self, names: Collection[str]) -> list[str]:
        return sorted(sorted(names), key=lambda name: -self._named[name].numel())


def _attributes(module: nn.Module) -> dict[str, Any]:
    plain = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, Tensor | list | tuple)
        and any(not isinstance(tensor, nn.Parameter) for tensor in tensors_in(value))
    }
    return torch_compat.parameters(module) | torch_compat.buffers(module) | plain


def _layer_name(parameters: list[str]) -> str:
    """The module's, if this is its weight. Otherwise the parameter's own."""
    *path, attribute = parameters[0].split(".")
    if path[-2:-1] == ["parametrizations"]:
        path, attribute = path[:-2], path[-1]
    elif attribute.endswith("_orig") or parameters[0].removesuffix("_v") + "_g" in parameters:
        # Where pruning and the older spectral and weight norms keep what the weight was.
        attribute = attribute.rpartition("_")[0]
    elif len(parameters) > 1:
        attribute = "weight" if path else attribute
    return ".".join(path if path and attribute == "weight" else [*path, attribute])
