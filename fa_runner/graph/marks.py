"""The hooks of the dry run, which put labelled nodes into autograd's graph.

Each layer becomes one node that hides its weight. Each input and output of a module, and the result
of a function such as `F.relu`, gets a node for its `Port`.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fa_runner.graph.dataflow import THINNING_FUNCTIONS, Call, Node, Port, is_passive, operation_of
from fa_runner.graph.weights import WeightSearch
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.layers.calls import function_name
from fa_runner.layers.fused.unfuse import UnfusedForward
from fa_runner.layers.weight_origin import Frame, common_start
from fa_runner.torch_compat import checkpoint_in_force, is_view, unseen_by_modes

_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "greater", "greater_equal", "heaviside"})


class _Mark(torch.autograd.Function):
    """Gives `value`, but appears in autograd's graph as computed from `source` alone."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        return value.detach()


class Marker(TorchFunctionMode):
    def __init__(
        self, model: nn.Module, layers: list[Layer], left: Collection[str], applied: Collection[str]
    ) -> None:
        super().__init__()
        self.marks: dict[Any, Node] = {}
        self.made: list[Any] = []  # autograd's nodes, also those that lead to no output
        self.stored: list[Any] = []  # and those of the tensors that modules hold afterwards
        self.compared: list[Any] = []  # and those of the tensors that meet a threshold
        self.has_checkpoints = False
        self.called = Counter[Layer]()
        self.weights = WeightSearch(model, left, applied, self._hook_functional)
        self.functions = CallSearch()
        self._anchor = torch.zeros((), requires_grad=True)
        self._frames: tuple[Frame, ...] = ()
        self._serials = count()
        self._in_layer = self._in_unfused = 0
        self._handles: list[Any] = []
        for layer in layers:
            self._hook_layer(layer)
            self._handles.append(layer.module.register_forward_pre_hook(self._enter_layer))
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                self._hook_module(name, module)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def mark_inputs(self, example: Any) -> calls.Arguments:
        marked: dict[int, Tensor] = {}

        def mark(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.is_floating_point():
                return value
            if value.layout != torch.strided:
                return value
            node = Node("input", is_model_input=True)
            return marked.setdefault(id(value), self._mark(node, self._anchor, value.clone()))

        args, kwargs = calls.as_arguments(example)
        return tuple(map(mark, args)), {key: mark(value) for key, value in kwargs.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_checkpoints |= checkpoint_in_force()[0] is not None
        kwargs = kwargs or {}
        frames = self._frames
        if self._in_layer or not frames:
            return func(*args, **kwargs)
        if function_name(func) in _COMPARISONS:
            self.compared += [tensor.grad_fn for tensor in calls.tensors_in(args)]
        result = self.weights.intercept(func, args, kwargs, frames)
        if result is not None:
            return result
        if func is F.scaled_dot_product_attention:
            # In a fused kernel, a learned bias on the scores would look like a weight.
            with sdpa_kernel(SDPBackend.MATH):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self.weights.origins.follow(func, args, kwargs, result, frames)
        self.made += [tensor.grad_fn for tensor in calls.tensors_in(result)]
        if self._in_unfused or not isinstance(result, Tensor):
            return result
        node = self.functions.called(func, result, frames)
        fresh = result.grad_fn not in self.marks and self.weights.origins.of(result) is None
        return self._mark(node, result, result) if node and fresh and self._can(result) else result

    def _hook_layer(self, layer: Layer) -> None:
        mark = partial(self._mark_layer, layer)
        module = layer.module
        self._handles.append(module.register_forward_hook(mark, prepend=True, with_kwargs=True))

    def _hook_functional(self, layer: Layer, parameter: str) -> None:
        self._hook_layer(layer)
        self._handles += [
            layer.module.register_forward_pre_hook(self._enter_layer),
            layer.module.register_forward_hook(partial(self._mark_functional, parameter)),
        ]

    def _hook_module(self, name: str, module: nn.Module) -> None:
        self._handles += [
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True),
            module.register_forward_hook(partial(self._leave, name), always_call=True),
        ]

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._frames += ((name, next(self._serials)),)
        self._in_unfused += isinstance(module.forward, UnfusedForward)
        self.weights.enter(module)
        inputs = calls.first_input(args, kwargs)
        # The caller of an in-place module may go on with the tensor that it passed.
        if not name or not isinstance(inputs, Tensor) or getattr(module, "inplace", False):
            return None
        return calls.with_first_input(args, kwargs, self._mark_port(name, True, inputs))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        self._frames = self._frames[:-1]
        self._in_unfused -= isinstance(module.forward, UnfusedForward)
        if not name:
            return None
        self.functions.returned(name, module, self._frames)
        return calls.map_first_output(output, partial(self._mark_port, name, False))

    def _enter_layer(self, *_: Any) -> None:
        self._in_layer += 1

    def _mark_layer(self, layer: Layer, _: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        inputs = calls.first_input(args, kwargs)
        layer.check(inputs, output)
        self._in_layer -= 1
        self.called[layer] += 1
        layer.input_shape = tuple(inputs.shape)
        source = inputs if inputs.requires_grad else self._anchor
        width = output.shape[layer.channel_axis] if output.ndim else 1
        node = Node("layer", layer=layer, width=width, dtype=output.dtype)
        return self._mark(node, source, output)

    def _mark_functional(self, parameter: str, module: nn.Module, _: Any, output: Tensor) -> Tensor:
        if self._in_unfused:
            return output
        self.functions.returned(parameter, module, self._frames)
        return self._mark(self.functions.node(None, output, self._frames), output, output)

    def _mark_port(self, module: str, at_input: bool, tensor: Tensor) -> Tensor:
        if not self._can(tensor):
            return tensor
        marked = self._mark(Node("port", port=Port.at(tensor, module, at_input)), tensor, tensor)
        if origin := self.weights.origins.of(tensor):
            self.weights.origins.assign(marked, origin)
        return marked

    def _can(self, tensor: Tensor) -> bool:
        plain = tensor.layout == torch.strided and not isinstance(tensor, nn.Parameter)
        return plain and tensor.requires_grad and torch.is_grad_enabled()

    def _mark(self, node: Node, source: Tensor, value: Tensor) -> Tensor:
        with unseen_by_modes():
            marked = _Mark.apply(source, value.detach())
            self.marks[marked.grad_fn] = node
        return marked


class CallSearch:
    def __init__(self) -> None:
        self._after: str | None = None
        self._frames: tuple[Frame, ...] = ()  # at the last return
        self._preceding: dict[str, dict[nn.Module, None]] = {}
        self._visits = Counter[str]()
        self._ordinals = Counter[str]()
        self._nodes: list[Node] = []

    def returned(self, name: str, module: nn.Module, frames: tuple[Frame, ...]) -> None:
        self._after = name
        self._frames = frames
        self._preceding.setdefault(name, {})[module] = None
        self._visits[name] += 1
        self._ordinals.clear()

    def called(self, func: Any, result: object, frames: tuple[Frame, ...]) -> Node | None:
        """A port's node for this function's result, or None if no tap would ever stand there."""
        function = function_name(func)
        self._ordinals[function] += 1
        if self._after is None or not isinstance(result, Tensor) or result.grad_fn is None:
            return None
        operation = operation_of(result.grad_fn)
        inputs = sum(source is not None for source, _ in result.grad_fn.next_functions)
        # Instance norm ends in a view.
        wanted = function in THINNING_FUNCTIONS or function == "instance_norm"
        if not wanted and (is_passive(operation, inputs) or is_view(result)):
            return None
        return self.node(function, result, frames)

    def node(self, function: str | None, result: Tensor, frames: tuple[Frame, ...]) -> Node:
        assert self._after is not None
        shared = common_start([self._frames, frames])
        entered = tuple(name for name, _ in frames[len(shared) :])
        visit = self._visits[self._after]
        ordinal = self._ordinals[function or ""]
        call = Call(self._after, (), visit, 0, function, ordinal, entered, False)
        self._nodes.append(Node("port", port=Port.at(result, shared[-1][0], call=call)))
        return self._nodes[-1]

    def finish(self, lengths: set[int]) -> None:
        """`lengths` are the sizes that the example's sequences may have."""
        for node in self._nodes:
            assert node.port and node.port.call
            after = node.port.call.after
            visits = self._visits[after]
            preceding = tuple(self._preceding[after])
            stepwise = visits > 1 and visits in lengths
            call = replace(node.port.call, preceding=preceding, visits=visits, stepwise=stepwise)
            # Only the model itself is sure to see every visit.
            node.port = replace(node.port, call=call, module="" if visits > 1 else node.port.module)
