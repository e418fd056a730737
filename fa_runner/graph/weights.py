"""Finding the weights that functions apply, and telling them from scales and shifts."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner import torch_compat
from fa_runner.graph.dataflow import (
    CUSTOM,
    JOINING,
    MIXING,
    NORMALISING,
    SHIFTING,
    SUMMING,
    Node,
    downstream,
)
from fa_runner.layers import weight_origin
from fa_runner.layers.base import Layer
from fa_runner.layers.calls import tensors_in
from fa_runner.layers.functional.interception import Enclosure, Interception
from fa_runner.layers.functional.products import Product, weighted_products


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
        self.origins = weight_origin.WeightOrigins()
        self.interception = Interception()
        self.layers: list[Layer] = []
        self.passed_over: set[str] = set()
        self._model = model
        self._left = left
        self._applied = applied
        self._on_layer = on_layer
        self._named = dict(model.named_parameters())
        self._homes: dict[str, weight_origin.Root] = {}
        self._roots: dict[weight_origin.Root, weight_origin.WeightOrigin] = {}
        for prefix, module in model.named_modules():
            for attribute, value in _attributes(module).items():
                name = f"{prefix}.{attribute}".lstrip(".")
                if name in self._named:
                    self._homes[name] = module, attribute
                if self.origins.of(value) is None:
                    names = frozenset([name] if name in self._named else [])
                    self._assign((module, attribute), value, weight_origin.WeightOrigin(names))

    def enter(self, module: nn.Module) -> None:
        """Notes a weight that a hook has computed and left in an attribute of the module."""
        for attribute, value in vars(module).items():
            origin = self.origins.of(value)
            if origin and not origin.is_root:
                root = weight_origin.WeightOrigin(origin.parameters, origin.part)
                self._assign((module, attribute), value, root)

    def intercept(
        self, func: Any, args: Any, kwargs: Any, frames: tuple[weight_origin.Frame, ...]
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
            functional = found or self._add(product, origin, names)
            functional.computed |= product.weight is not self._named[names[0]]
            functional.takes_constants |= not sure
            self._enclosure(functional, [origin, self.origins.of(product.bias)], frames)
            return self.interception.apply(functional, product, self.origins)
        return None

    def finish(self, native: list[Layer]) -> None:
        """Tell apart the weights that have one name."""
        weights = dict.fromkeys((ly.name, ly.weight_identity) for ly in self.layers)
        counts = Counter(name for name, _ in weights)
        numbers = Counter[str]()
        for name, identity in weights:
            for layer in self.layers:
                if counts[name] > 1 and (layer.name, layer.weight_identity) == (name, identity):
                    layer.name = f"{name}.{numbers[name]}"
            numbers[name] += 1
        reached = {parameter for layer in self.layers for parameter in layer.weight_parameters()}
        self.interception.sharers = [layer.module for layer in native if layer.weight in reached]

    def _add(
        self, product: Product, origin: weight_origin.WeightOrigin, names: list[str]
    ) -> weight_origin.FunctionalWeight:
        bias = None
        bias_origin = self.origins.of(product.bias)
        if isinstance(product.bias, nn.Parameter) and bias_origin and product.bias.ndim == 1:
            (name,) = bias_origin.parameters
            bias = name, self._homes[name]
        sources = [self._homes[name] for name in names]
        functional = weight_origin.FunctionalWeight(
            product.form, weight_origin.WeightOrigin(origin.parameters, origin.part), sources, bias
        )
        functional.computed = product.weight is not self._named[names[0]]
        functional.remember(product.weight)
        layer = product.form.layer(_layer_name(names), functional)
        layer.native = False
        self.layers.append(layer)
        self.interception.add(functional, product.weight.shape)
        self._on_layer(layer, names[0])
        return functional

    def _enclosure(
        self,
        functional: weight_origin.FunctionalWeight,
        origins: list[weight_origin.WeightOrigin | None],
        frames: tuple[weight_origin.Frame, ...],
    ) -> None:
        weight, bias = origins
        assert weight is not None
        name, _ = weight_origin.common_start([frames, weight.within])[-1]
        enclosure = self.interception.enclosures.setdefault(
            self._model.get_submodule(name), Enclosure()
        )
        if functional not in enclosure.functionals:
            enclosure.functionals.append(functional)
        enclosure.roots |= {
            r: self._roots[r] for r in (*weight.roots, *(bias.roots if bias else ()))
        }

    def _assign(
        self, root: weight_origin.Root, value: Any, origin: weight_origin.WeightOrigin
    ) -> None:
        self._roots[root] = origin
        self.origins.assign(value, replace(origin, roots=frozenset([root])))

    def _by_size(self, names: Collection[str]) -> list[str]:
        return sorted(sorted(names), key=lambda name: -self._named[name].numel())


def _attributes(module: nn.Module) -> dict[str, Any]:
    plain = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, Tensor | list | tuple)
        and any(not isinstance(tensor, nn.Parameter) for tensor in tensors_in(value))
    }
    # A scripted module's tables are no dicts.
    tables = torch_compat.parameters(module), torch_compat.buffers(module), plain
    return {name: value for table in tables for name, value in table.items()}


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


_HARMLESS = JOINING | NORMALISING


def account_for_parameters(nodes: list[Node], vectors: set[str]) -> None:
    """Follows each parameter to where it meets the data, and fills in that node's lists."""
    carried: dict[Node, list[str]] = {}  # for each node that depends on parameters alone
    looked_up: dict[Node, list[str]] = {}  # and for each that depends on embeddings too
    for node in nodes:
        if node.parameter:
            carried[node] = [node.parameter]
            continue
        names = _gather(node, carried)
        tables = _gather(node, looked_up)
        data = [source for source in node.inputs if source not in carried]
        mixing = not node.layer and node.operation in MIXING
        if node.inputs and not (data or mixing or node.weighted):
            carried[node] = names
            continue
        node.reads = names
        if node.is_embedding:
            looked_up[node] = names
        elif tables and not node.layer and all(source in looked_up for source in data):
            looked_up[node] = tables
            tables = []
        if mixing:
            matrices = [name for name in names if name not in vectors]
            node.hidden_weights = [*(matrices or names), *tables]
        elif names and not node.weighted and node.operation not in _HARMLESS:
            node.hidden_weights = _weights_in_broadcasts(node, data, vectors)


def _gather(node: Node, names: dict[Node, list[str]]) -> list[str]:
    return list(dict.fromkeys(name for source in node.inputs for name in names.get(source, [])))


def _weights_in_broadcasts(node: Node, data: list[Node], vectors: set[str]) -> list[str]:
    """A product or a distance may be written as a broadcast and a sum."""
    matrices = [name for name in node.reads if name not in vectors]
    if node.operation in SHIFTING:
        spreads_data = all(math.prod(source.shape) < math.prod(node.shape) for source in data)
        return matrices if spreads_data else []
    sums_features = any(
        user.operation in SUMMING
        and user.shape in (node.shape[:-1], (*node.shape[:-1], 1))
        and user.shape[-1:] != node.shape[-1:]
        for user in downstream([node], lambda n: not (n.port and n.port.call))
    )
    # Nothing is known of a custom function. With a vector it may be a scale, if it keeps the shape.
    reshapes = node.operation.startswith(CUSTOM) and all(n.shape != node.shape for n in data)
    return matrices or (node.reads if sums_features or reshapes else [])
