"""Choosing the blocks that checkpointed backprop runs again in its backward pass.

A block has to be callable, so it is a module, or a layer of an `nn.Sequential` with the weightless
modules behind it. The search goes down from the model until a module holds no blocks of its own.
A model whose `forward` calls the layers itself is cut at their inputs instead.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from fa_runner.errors import SetupError, listing
from fa_runner.graph.dataflow import Port
from fa_runner.layers.adapted import has_plain_adapter
from fa_runner.planning.plan import Plan


@dataclass
class Blocks:
    modules: dict[str, nn.Module] = field(default_factory=dict)
    # The places of the children that make up each block of a sequence.
    spans: dict[nn.Sequential, dict[str, range]] = field(default_factory=dict)
    cuts: list[Port] = field(default_factory=list)  # in place of those two


def find_blocks(model: nn.Module, plan: Plan) -> Blocks:
    search = _Search(model, plan)
    search.enter("", model)
    outside = search.layers_outside()
    if not outside:
        return search.blocks
    if cuts := _inputs_on_the_trunk(plan):
        return Blocks(cuts=cuts)
    raise SetupError(
        f"checkpoint cannot cut {type(model).__name__} into blocks: most of its activations come "
        f"from {listing(outside)}, which no block holds. Put each layer and what follows it into "
        "a module of their own, or all into an nn.Sequential."
    )


def _inputs_on_the_trunk(plan: Plan) -> list[Port]:
    """Those of the layers behind the first, where nothing goes past them."""
    flow = plan.flow
    later = {layer.name for layer in flow.called[1:]}
    ports = (node.port for node in flow.bottlenecks(flow.outputs[0]) if node.port)
    inputs = (port for port in ports if port.at_input and port.module in later)
    return [port for port in inputs if len(flow.visits(port.name)) == 1]


class _Search:
    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.blocks = Blocks()
        self._model = model
        self._plan = plan
        nodes = plan.flow.nodes
        self._called = {"", *(node.port.module for node in nodes if node.port)}
        self._entries = Counter[str]()  # of each hidden layer's outputs
        for node in nodes:
            if node.layer and node.name not in plan.output_layers:
                self._entries[node.name] += math.prod(node.shape)
        self._covered: set[str] = set()

    def enter(self, name: str, module: nn.Module) -> None:
        if name in self._called and _is_plain_sequence(module):
            self._enter_sequence(name, module)
            return
        for key, child in module.named_children():
            path = _joined(name, key)
            if self._holds_blocks(path, child):
                self.enter(path, child)
            elif _is_composite(child) or len(self._layers_in(path)) > 1:
                self.blocks.modules[path] = child
                self._covered |= self._layers_in(path)

    def layers_outside(self) -> list[str]:
        """Those that no block holds, if they give most of the activations."""
        outside = [name for name in self._entries if name not in self._covered]
        are_most = 2 * sum(self._entries[name] for name in outside) > self._entries.total()
        return outside if are_most else []

    def _enter_sequence(self, name: str, sequence: nn.Module) -> None:
        assert isinstance(sequence, nn.Sequential)
        keys = {child: key for key, child in sequence.named_children()}
        spans: dict[str, range] = {}
        current = None
        for place, child in enumerate(sequence):
            path = _joined(name, keys[child])
            if self._holds_blocks(path, child):
                self.enter(path, child)
                current = None
            elif layers := self._layers_in(path):
                current = _joined(name, str(place)) if path in spans else path
                spans[current] = range(place, place + 1)
                self._covered |= layers
            elif current and path not in self._plan.output_layers:
                spans[current] = range(spans[current].start, place + 1)
            else:
                current = None
        self.blocks.spans[sequence] = spans

    def _holds_blocks(self, name: str, module: nn.Module) -> bool:
        """Also true for what cannot be a block, since it is not called or overwrites its input."""
        if not _is_composite(module):
            return False
        inside = list(module.modules())
        if name not in self._called or getattr(inside[1], "inplace", False):
            return True
        if any(_lies_in(layer, name) for layer in self._plan.output_layers):
            return True
        has_most_layers = 2 * len(self._layers_in(name)) > len(self._entries)
        has_list = any(isinstance(it, nn.Sequential | nn.ModuleList) for it in inside)
        return (has_most_layers and has_list) or any(map(_repeats_a_block, inside))

    def _layers_in(self, name: str) -> set[str]:
        return {layer for layer in self._entries if _lies_in(layer, name)}


def _is_plain_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _is_composite(module: nn.Module) -> bool:
    """A layer with an adapter is still one layer."""
    if has_plain_adapter(module):
        return False
    return any(True for child in module.children() for _ in child.parameters())


def _repeats_a_block(module: nn.Module) -> bool:
    """Whether several children are of one class, and each has several matrices or kernels."""
    kinds = [type(child) for child in module.children() if _matrices_in(child) > 1]
    return len(set(kinds)) < len(kinds)


def _matrices_in(module: nn.Module) -> int:
    """Without those of LoRA, so that adapters change no block."""
    weights = (weight for name, weight in module.named_parameters() if "lora_" not in name)
    return sum(weight.ndim > 1 for weight in weights)


def _lies_in(layer: str, module: str) -> bool:
    return f"{layer}.".startswith(f"{module}.")


def _joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child
