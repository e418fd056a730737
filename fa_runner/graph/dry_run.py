"""One forward pass that leaves no trace, and reads the model's structure from autograd's graph.

Each layer is replaced in the graph by one opaque node. A parameter that can still be reached is
therefore used somewhere that no hook sees.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, first_line
from fa_runner.graph.accounting import account_for_parameters
from fa_runner.graph.dataflow import Dataflow, Node, Port
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.torch_compat import BatchNorm, output_shape


class _Mark(torch.autograd.Function):
    """A node with the value of `value` that depends on `source` alone."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        return value.detach()


def dry_run(model: nn.Module, layers: list[Layer], example: Any) -> Dataflow:
    recorder = _Recorder()
    with ExitStack() as stack:
        for context in (calls.untouched(model), _as_in_training(model), torch.enable_grad()):
            stack.enter_context(context)
        for handle in recorder.hook(model, layers):
            stack.callback(handle.remove)
        args, kwargs = recorder.mark_inputs(example)
        try:
            output = model(*args, **kwargs)
        except SetupError:
            raise
        except Exception as error:
            shapes = [tuple(tensor.shape) for tensor in calls.tensors_in((args, kwargs))]
            raise SetupError(
                f"The model fails on an example of shape {', '.join(map(str, shapes))}: "
                f"{first_line(error)}"
            ) from error
    return recorder.read_graph(model, output)


@contextmanager
def _as_in_training(model: nn.Module) -> Iterator[None]:
    """Training-only branches run, and frozen weights show in the graph."""
    modes = {module: module.training for module in model.modules()}
    frozen = [p for p in model.parameters() if p.is_floating_point() and not p.requires_grad]
    for module in modes:
        # Batch statistics would refuse an example of one sample.
        module.training = not isinstance(module, BatchNorm)
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for parameter in frozen:
            parameter.requires_grad_(False)


class _Recorder:
    def __init__(self) -> None:
        self._anchor = torch.zeros((), requires_grad=True)
        self._marks: dict[Any, Node] = {}
        self._called: dict[Layer, None] = {}

    def hook(self, model: nn.Module, layers: list[Layer]) -> Iterator[Any]:
        for layer in layers:
            yield layer.module.register_forward_hook(
                partial(self._mark_layer, layer), prepend=True, with_kwargs=True
            )
        for name, module in model.named_modules():
            if module is model or isinstance(module, torch.jit.ScriptModule):
                continue
            # The caller of an in-place module may go on with the tensor that it passed.
            if not getattr(module, "inplace", False):
                yield module.register_forward_pre_hook(
                    partial(self._mark_input, name), with_kwargs=True
                )
            yield module.register_forward_hook(partial(self._mark_output, name))

    def mark_inputs(self, example: Any) -> calls.Arguments:
        marked: dict[int, Tensor] = {}

        def mark(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.is_floating_point():
                return value
            node = Node("input", is_model_input=True)
            return marked.setdefault(id(value), self._mark(node, self._anchor, value.clone()))

        args, kwargs = calls.as_arguments(example)
        return tuple(map(mark, args)), {key: mark(value) for key, value in kwargs.items()}

    def read_graph(self, model: nn.Module, output: Any) -> Dataflow:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        ends = [tensor.grad_fn for tensor in calls.tensors_in(output) if tensor.grad_fn]
        if not ends:
            raise SetupError("The model's output does not depend on its parameters.")
        edges: dict[Any, list[tuple[Any, int]]] = {}
        pending: list[Any] = list(ends)
        while pending:
            function = pending.pop()
            if function not in edges:
                edges[function] = [
                    (source, slot)
                    for source, slot in function.next_functions
                    if source and (not hasattr(source, "variable") or id(source.variable) in names)
                ]
                pending += [source for source, _ in edges[function]]

        nodes: dict[Any, Node] = {}
        order = TopologicalSorter({key: [s for s, _ in sources] for key, sources in edges.items()})
        for function in order.static_order():
            node = nodes[function] = self._marks.get(function) or Node(type(function).__name__)
            if node.operation == "CheckpointFunctionBackward":
                raise SetupError("Re-entrant checkpointing hides layers. Pass use_reentrant=False.")
            node.shape = output_shape(function)
            if hasattr(function, "variable"):
                node.parameter = names[id(function.variable)]
            for source, slot in edges[function]:
                node.inputs.append(nodes[source])
                node.slots.append(slot)
                nodes[source].users.append(node)
        vectors = {n for n, p in model.named_parameters() if sum(s > 1 for s in p.shape) <= 1}
        account_for_parameters(list(nodes.values()), vectors)
        return Dataflow(
            nodes=list(nodes.values()),
            outputs=[nodes[end] for end in ends],
            output_shape=tuple(output.shape) if isinstance(output, Tensor) else None,
            called=list(self._called),
            vectors=vectors,
        )

    def _mark(self, node: Node, source: Tensor, value: Tensor) -> Tensor:
        marked = _Mark.apply(source, value.detach())
        self._marks[marked.grad_fn] = node
        return marked

    def _mark_layer(self, layer: Layer, _: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        inputs = calls.first_input(args, kwargs)
        layer.check(inputs, output)
        self._called[layer] = None
        layer.input_shape = tuple(inputs.shape)
        source = inputs if inputs.requires_grad else self._anchor
        return self._mark(
            Node("layer", layer=layer, width=output.shape[layer.channel_axis]), source, output
        )

    def _mark_port(self, module: str, at_input: bool, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad or not torch.is_grad_enabled():
            return tensor
        channels_last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
        port = Port(module, at_input, tuple(tensor.shape), channels_last)
        return self._mark(Node("port", port=port), tensor, tensor)

    def _mark_input(self, name: str, _: Any, args: Any, kwargs: Any) -> calls.Arguments | None:
        inputs = calls.first_input(args, kwargs)
        if not isinstance(inputs, Tensor):
            return None
        return calls.with_first_input(args, kwargs, self._mark_port(name, True, inputs))

    def _mark_output(self, name: str, _module: Any, _args: Any, output: Any) -> Any:
        return calls.map_first_output(output, partial(self._mark_port, name, False))
