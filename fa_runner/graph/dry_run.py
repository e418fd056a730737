"""The dry run: one forward pass that shows a model's structure, and changes nothing in the model.

No list of modules tells in which order they run, or which functions stand between them. Autograd's
graph does. So the model runs once on the example, while `marks.py` puts a labelled node into that
graph at each layer and at each place where a hook could stand. `fc2(relu(fc1(x)))` becomes
input → layer fc1 → relu → port → layer fc2. A weight that still shows in the graph is used where no
hook sees it, and the plan refuses it. The result is a `Dataflow`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.graph.dataflow import CUSTOM, UNBINDING, Dataflow, Node, operation_of, upstream
from fa_runner.graph.marks import Marker
from fa_runner.graph.weights import account_for_parameters
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.layers.misfits import about_example
from fa_runner.streams import separate_streams
from fa_runner.torch_compat import BatchNorm, output_shape, selected_index


def dry_run(
    model: nn.Module, layers: list[Layer], example: Any, left: Collection[str] = ()
) -> Dataflow:
    """Weights that functions apply become layers too, but for the parameters in `left`.

    A model may skip layers at random while it trains. So where some were left out, the modules
    round them are tried in eval mode, and the pass that reaches most is the one that counts.
    """

    def run(evaluating: set[nn.Module], applied: frozenset[str] = frozenset()) -> Dataflow:
        with as_in_training(model, evaluating):
            marker, output = _record(model, example, partial(Marker, model, layers, left, applied))
        marker.weights.finish(layers)
        flow = _read_graph(model, marker, output, sequence_lengths(example))
        # A product of two weights that reached the output was a layer, so run again with it as one.
        hidden = {name for node in flow.nodes for name in node.hidden_weights}
        missed = (hidden & marker.weights.passed_over) - applied
        return run(evaluating, applied | missed) if missed else flow

    first = flow = run(set())
    best = set[nn.Module]()
    most = _reached(model, first)
    evaluating = set[nn.Module]()
    while more := _owners_of_unreached(model, flow) - evaluating:
        evaluating |= more
        try:
            flow = run(evaluating)
        except SetupError:
            break
        if _reached(model, flow) > most and _ends_of(flow) == _ends_of(first):
            best = set(evaluating)
            most = _reached(model, flow)
    if not evaluating:
        return first
    flow = run(best)  # again, since each pass leaves its shapes in the layers
    flow.may_skip = bool(best)
    return flow


def _reached(model: nn.Module, flow: Dataflow) -> set[Tensor]:
    read = (model.get_parameter(node.parameter) for node in flow.nodes if node.parameter)
    return {*read, *(parameter for layer in flow.called for parameter in layer.parameters())}


def _owners_of_unreached(model: nn.Module, flow: Dataflow) -> set[nn.Module]:
    unreached = set(model.parameters()) - _reached(model, flow)
    modules = model.modules() if unreached else ()
    return {module for module in modules if not unreached.isdisjoint(module.parameters())}


def _ends_of(flow: Dataflow) -> object:
    return flow.returned, [node.operation for node in flow.outputs]


def _record(model: nn.Module, example: Any, mark: Callable[[], Marker]) -> tuple[Marker, Any]:
    with (
        calls.untouched(model),
        # The same structure, whatever was drawn before.
        separate_streams(next(model.parameters()).device, 0, "dry run"),
        _without_kept_graphs(model),
        torch.enable_grad(),
        closing(mark()) as marker,
    ):
        args, kwargs = marker.mark_inputs(example)
        try:
            with marker:
                output = model(*args, **kwargs)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(about_example(model, example, error)) from error
        stored = calls.tensors_in([list(vars(module).values()) for module in model.modules()])
        marker.stored = [tensor.grad_fn for tensor in stored]
    return marker, output


@contextmanager
def as_in_training(model: nn.Module, evaluating: set[nn.Module]) -> Iterator[None]:
    """Training-only branches run, and frozen weights show in the graph."""
    modes = {module: module.training for module in model.modules()}
    frozen = [p for p in model.parameters() if p.is_floating_point() and not p.requires_grad]
    for module in modes:
        # Batch statistics would refuse an example of one sample.
        module.training = not (isinstance(module, BatchNorm) or module in evaluating)
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for parameter in frozen:
            parameter.requires_grad_(False)


@contextmanager
def _without_kept_graphs(model: nn.Module) -> Iterator[None]:
    """A state or a cache in an attribute brings no graph into the dry run, and takes none out."""
    before = {module: dict(vars(module)) for module in model.modules()}
    for module, attributes in before.items():
        for name, value in attributes.items():
            if isinstance(value, Tensor) and value.grad_fn:
                vars(module)[name] = value.detach()
    try:
        yield
    finally:
        for module, attributes in before.items():
            for name, value in list(vars(module).items()):
                changed = value is not attributes.get(name)
                both = calls.tensors_in((value, attributes.get(name))) if changed else ()
                if any(tensor.grad_fn for tensor in both):
                    del vars(module)[name]
                    if name in attributes:
                        vars(module)[name] = attributes[name]


def _read_graph(model: nn.Module, marker: Marker, output: Any, lengths: set[int]) -> Dataflow:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    ends = [tensor.grad_fn for tensor in calls.tensors_in(output) if tensor.grad_fn]
    if not ends:
        raise SetupError(
            "The model's output does not depend on its parameters. Return the logits as a tensor, "
            "with no detach, argmax or torch.no_grad() on the way."
        )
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
        node = nodes[function] = marker.marks.get(function) or Node(operation_of(function))
        if node.operation == f"{CUSTOM}CheckpointFunctionBackward":
            raise SetupError("Re-entrant checkpointing hides layers. Pass use_reentrant=False.")
        node.shape = output_shape(function)
        node.index = selected_index(function)
        if hasattr(function, "variable"):
            node.parameter = names[id(function.variable)]
        for source, slot in edges[function]:
            node.inputs.append(nodes[source])
            node.slots.append(slot)
            nodes[source].users.append(node)
    vectors = {n for n, p in model.named_parameters() if sum(s > 1 for s in p.shape) <= 1}
    marker.functions.finish(lengths)
    account_for_parameters(list(nodes.values()), vectors)
    mark_steps([node for key, node in marker.marks.items() if key in nodes], marker.called, lengths)
    aside = [function for function in marker.made if function and function not in nodes]
    kept = [*ends, *marker.stored, *(source for it in aside for source, _ in it.next_functions)]
    return Dataflow(
        nodes=list(nodes.values()),
        outputs=[nodes[end] for end in ends],
        output_shape=tuple(output.shape) if isinstance(output, Tensor) else None,
        returned=[tuple(tensor.shape) for tensor in calls.tensors_in(output)],
        called=list(marker.called),
        vectors=vectors,
        interception=marker.weights.interception,
        has_checkpoints=marker.has_checkpoints,
        kept={nodes[function] for function in kept if function in nodes},
        thresholded=_nearest_nodes(marker.compared, nodes),
    )


def _nearest_nodes(functions: list[Any], nodes: Mapping[Any, Node]) -> set[Node]:
    """In `potential - threshold > 0` the difference leads to no output, so it has no node."""
    met: set[Any] = set()
    pending = list(functions)
    while pending:
        function = pending.pop()
        if function is not None and function not in met:
            met.add(function)
            if function not in nodes:
                pending += [source for source, _ in function.next_functions]
    return {nodes[function] for function in met if function in nodes}


def sequence_lengths(example: Any) -> set[int]:
    """Either of the first two axes may be time, in features or in tokens."""
    tensors = (t for t in calls.tensors_in(example) if t.ndim > 1 + t.is_floating_point())
    return {size for tensor in tensors for size in tensor.shape[:2]}


def mark_steps(nodes: list[Node], called: Mapping[Layer, int], lengths: set[int]) -> None:
    """`nodes` are in the order of their making, and `called` counts each layer's calls."""
    for layer, times in called.items():
        rows = layer.channel_axis == -1 and len(layer.input_shape or ()) == 2
        if not (layer.steps or layer.time_major) and rows and times > 1 and times in lengths:
            layer.steps = _direction([node for node in nodes if node.layer is layer], times)


def _direction(uses: list[Node], length: int) -> int:
    """1 if the first call reads the sequence's start, and -1 if it reads its end."""
    for use in uses:
        before = upstream([use], _picks)
        read = {node.index for node in before if node.index is not None}
        for node in (node for node in (use, *before) if not _picks(node)):
            edges = zip(node.inputs, node.slots, strict=True)
            read |= {slot for source, slot in edges if source.operation in UNBINDING}
        if read:
            return 1 if 0 in read or not read & {-1, length - 1} else -1
    return 1


def _picks(node: Node) -> bool:
    return node.index is not None or node.operation in UNBINDING
