"""The hooks of the dry run, which leave marks in autograd's graph.

Each layer is replaced in the graph by one opaque node. A parameter that can still be reached is
therefore used somewhere that no hook sees.
"""

from collections import Counter
from collections.abc import Collection
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fa_runner.graph.call_search import CallSearch
from fa_runner.graph.dataflow import Node, Port
from fa_runner.graph.weight_search import WeightSearch
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.layers.exposed import ExposedForward
from fa_runner.layers.origins import Frame
from fa_runner.torch_compat import unseen_by_modes


class _Mark(torch.autograd.Function):
    """A node with the value of `value` that depends on `source` alone."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        return value.detach()


class Recorder(TorchFunctionMode):
    def __init__(
        self, model: nn.Module, layers: list[Layer], left: Collection[str], applied: Collection[str]
    ) -> None:
        super().__init__()
        self.marks: dict[Any, Node] = {}
        self.made: list[Any] = []  # autograd's nodes, also those that lead to no output
        self.stored: list[Any] = []  # and those of the tensors that modules hold afterwards
        self.called = Counter[Layer]()
        self.weights = WeightSearch(model, left, applied, self._hook_stand_in)
        self.functions = CallSearch()
        self._anchor = torch.zeros((), requires_grad=True)
        self._stack: tuple[Frame, ...] = ()
        self._serials = count()
        self._in_layer = self._in_exposure = 0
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
        kwargs, stack = kwargs or {}, self._stack
        if self._in_layer or not stack:
            return func(*args, **kwargs)
        result = self.weights.intercept(func, args, kwargs, stack)
        if result is not None:
            return result
        if func is F.scaled_dot_product_attention:
            # In a fused kernel, a learned bias on the scores would look like a weight.
            with sdpa_kernel(SDPBackend.MATH):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self.weights.origins.follow(func, args, kwargs, result, stack)
        self.made += [tensor.grad_fn for tensor in calls.tensors_in(result)]
        if self._in_exposure or not isinstance(result, Tensor):
            return result
        node = self.functions.called(func, result, stack)
        fresh = result.grad_fn not in self.marks and self.weights.origins.of(result) is None
        return self._mark(node, result, result) if node and fresh and self._can(result) else result

    def _hook_layer(self, layer: Layer) -> None:
        self._handles.append(
            layer.module.register_forward_hook(
                partial(self._mark_layer, layer), prepend=True, with_kwargs=True
            )
        )

    def _hook_stand_in(self, layer: Layer, parameter: str) -> None:
        self._hook_layer(layer)
        self._handles += [
            layer.module.register_forward_pre_hook(self._enter_layer),
            layer.module.register_forward_hook(partial(self._mark_stand_in, parameter)),
        ]

    def _hook_module(self, name: str, module: nn.Module) -> None:
        self._handles += [
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True),
            module.register_forward_hook(partial(self._leave, name), always_call=True),
        ]

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._stack += ((name, next(self._serials)),)
        self._in_exposure += isinstance(module.forward, ExposedForward)
        self.weights.enter(module)
        inputs = calls.first_input(args, kwargs)
        # The caller of an in-place module may go on with the tensor that it passed.
        if not name or not isinstance(inputs, Tensor) or getattr(module, "inplace", False):
            return None
        return calls.with_first_input(args, kwargs, self._mark_port(name, True, inputs))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        self._stack = self._stack[:-1]
        self._in_exposure -= isinstance(module.forward, ExposedForward)
        if not name:
            return None
        self.functions.returned(name, module, self._stack)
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
        return self._mark(Node("layer", layer=layer, width=width), source, output)

    def _mark_stand_in(self, parameter: str, module: nn.Module, _: Any, output: Tensor) -> Tensor:
        if self._in_exposure:
            return output
        self.functions.returned(parameter, module, self._stack)
        return self._mark(self.functions.node(None, output, self._stack), output, output)

    def _mark_port(self, module: str, at_input: bool, tensor: Tensor) -> Tensor:
        if not self._can(tensor):
            return tensor
        marked = self._mark(Node("port", port=Port.at(tensor, module, at_input)), tensor, tensor)
        if origin := self.weights.origins.of(tensor):
            self.weights.origins.plant(marked, origin)
        return marked

    def _can(self, tensor: Tensor) -> bool:
        plain = tensor.layout == torch.strided and not isinstance(tensor, nn.Parameter)
        return plain and tensor.requires_grad and torch.is_grad_enabled()

    def _mark(self, node: Node, source: Tensor, value: Tensor) -> Tensor:
        with unseen_by_modes():
            marked = _Mark.apply(source, value.detach())
            self.marks[marked.grad_fn] = node
        return marked
