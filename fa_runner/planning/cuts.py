"""Where the gradient from above is stopped behind each tap, and who can see the place.

Behind a tap come operations without weights, such as pooling, and then the next layers. Detaching
the tensor there is the quickest way to stop the gradient, but a penalty on anything computed from
the detached tensor would be lost. So the plan records whether anyone's code could take one.
"""

from dataclasses import dataclass

from torch import nn

from fa_runner.graph.dataflow import Dataflow, Node, downstream, upstream
from fa_runner.layers.base import Layer
from fa_runner.planning.taps import Tap


@dataclass(frozen=True)
class TapCut:
    module: nn.Module | None  # the last whose input is the only way on from the tap
    untouched: bool  # no operation, which might work in place, lies between the two
    sealed: bool  # that module is a layer, whose code takes no penalty
    kept: bool  # in the dry run, the model used a tensor behind the cut for more than its logits
    receivers: tuple[nn.Module, ...]  # the modules whose hooks see such a tensor
    blocks: tuple[frozenset[Layer], ...]  # the layers before the tap, and those after it


def cut_behind(tap: Tap, model: nn.Module, flow: Dataflow, tapped: set[Node]) -> TapCut:
    visits = flow.visits(tap.name)
    chain = visits[:1] if tap.over_time else _chain_from(visits[0], flow)
    ends = [
        n for n in chain[1:] if n.port and n.port.at_input and len(flow.visits(n.port.name)) == 1
    ]
    cut = ends[-1] if ends else visits[0] if tap.port.at_input else None
    module = model.get_submodule(cut.port.module) if cut and cut.port else None
    behind = _without_weights([cut] if cut in ends and cut else visits, flow)
    ports = [node.port for node in behind if node.port and not node.port.call]
    around = (walk(visits, tapped.__contains__) for walk in (upstream, downstream))
    return TapCut(
        module,
        untouched=cut is not None and all(node.port for node in chain[: chain.index(cut)]),
        sealed=module is not None and _is_layer(module, flow),
        kept=not behind.isdisjoint(flow.kept),
        receivers=tuple(
            model.get_submodule(port.module) for port in ports if cut is None or port != cut.port
        ),
        blocks=tuple(frozenset(node.layer for node in side if node.layer) for side in around),
    )


def _chain_from(node: Node, flow: Dataflow) -> list[Node]:
    chain = [node]
    while len(node.users) == 1 and node not in flow.outputs:
        (node,) = node.users
        if node.weighted or node.reads or len(node.inputs) > 1:
            break
        chain.append(node)
    return chain


def _without_weights(starts: list[Node], flow: Dataflow) -> set[Node]:
    """The starts, and all that is computed from them alone."""
    found = set(starts)
    for node in flow.nodes:
        if node.inputs and not node.weighted and found.issuperset(node.inputs):
            found.add(node)
    return found


def _is_layer(module: nn.Module, flow: Dataflow) -> bool:
    pytorchs = type(module).__module__.startswith("torch.nn.modules.")
    has_weights = next(module.parameters(recurse=False), None) is not None
    return (pytorchs and has_weights) or any(layer.module is module for layer in flow.called)
