"""Which signal each layer gets, in words, read from the same plan that places the hooks."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from fa_runner.errors import listing
from fa_runner.graph.dataflow import Node, upstream
from fa_runner.planning.plan import Plan


@dataclass(frozen=True)
class Wire:
    layer: str
    kind: str
    signal: str


Signals = dict[tuple[str, str], None]  # (how, sender) pairs, as an ordered set
_NONE = ("no signal", "")


def describe_wiring(model: nn.Module, plan: Plan) -> list[Wire]:
    arriving = _arriving_signals(plan)
    signals: dict[tuple[str, str], Signals] = {}
    for node in plan.flow.nodes:
        for name, kind, parameters in _parts(model, node):
            reaching = signals.setdefault((name, kind), {})
            if any(parameter.requires_grad for parameter in parameters):
                reaching.update(arriving[node] or {_NONE: None})
    for layer in plan.layers:
        signals.setdefault((layer.name, layer.kind), {("not reached", ""): None})
    return [Wire(*part, _in_words(found) or "frozen") for part, found in signals.items()]


def _parts(model: nn.Module, node: Node) -> Iterator[tuple[str, str, list[Tensor]]]:
    """The name, kind and parameters of each row that this node belongs to."""
    if node.layer:
        yield node.name, node.layer.kind, node.layer.parameters()
    for name in node.reads:
        owner = name.rpartition(".")[0]
        module = model.get_submodule(owner)
        if owner and not list(module.children()):
            yield owner, type(module).__name__, [model.get_parameter(name)]
        else:
            yield name, "parameter", [model.get_parameter(name)]


def _arriving_signals(plan: Plan) -> dict[Node, Signals]:
    """What reaches each node's output."""
    tapped, cut = plan.tapped_nodes(), set(plan.cut_layers())
    arriving: dict[Node, Signals] = {node: {} for node in plan.flow.nodes}
    for node in plan.flow.outputs:
        arriving[node]["true gradient", ""] = None
    for node in reversed(plan.flow.nodes):
        if (
            node.layer
            and node.name not in plan.output_layers
            and plan.assignment[node.name].per_layer
        ):
            arriving[node] = {(f"{plan.assignment[node.name].name}'s own signal", ""): None}
        passed = arriving[node]
        if node in tapped:
            passed = {(f"{plan.taps[tapped[node]].name} at tap", tapped[node].name): None}
        elif node.layer in cut:
            passed = {}
        elif node.layer or node.hidden_weights:
            rule = plan.assignment.passing(node.name)
            how = "backprop" if rule.transports or not node.layer else rule.name
            passed = {(f"{how} from", node.name): None}
        for source in node.inputs:
            arriving[source].update(passed)
    return arriving


def _in_words(signals: Signals) -> str:
    senders: dict[str, list[str]] = {}
    for how, sender in [pair for pair in signals if pair != _NONE] or signals:
        senders.setdefault(how, []).append(sender)
    return " + ".join(f"{how} {listing(names, most=2)}".strip() for how, names in senders.items())


def inner_note(plan: Plan) -> str | None:
    """Names the layers of a direct rule that no tap's signal reaches directly."""
    tapped = plan.tapped_nodes()
    reached = upstream(tapped, lambda node: bool(node.layer or node in tapped))
    direct = {node.name for node in reached if node.layer} | set(plan.output_layers)
    hidden = dict.fromkeys(node.name for node in plan.flow.nodes if node.layer)
    served = [n for n in hidden if plan.assignment[n].tapped and n not in plan.output_layers]
    fallen = [name for name in served if name not in direct]
    if not fallen:
        return None
    return (
        f"{len(fallen)} of {len(served)} hidden layers have no tap of their own, and learn by the "
        f"inner rule, {plan.assignment.inner.name}: {listing(fallen)}."
    )
