"""Which signal each layer gets, in words, read from the same plan that places the hooks."""

from dataclasses import dataclass

from torch import nn

from fa_runner.errors import listing
from fa_runner.layers.dataflow import Node
from fa_runner.rules.plan import Plan


@dataclass(frozen=True)
class Wire:
    layer: str
    kind: str
    signal: str


def describe_wiring(model: nn.Module, plan: Plan) -> list[Wire]:
    named = dict(model.named_parameters())
    arriving = _arriving_signals(plan)
    rows: dict[str, tuple[str, dict[tuple[str, str], None], list[nn.Parameter]]] = {}
    for node in plan.flow.nodes:
        if node.layer:
            rows.setdefault(node.name, (node.layer.kind, {}, node.layer.parameters()))[1].update(  # type: ignore[arg-type]
                arriving[node]
            )
        for name in node.reads:
            owner = name.rpartition(".")[0]
            module = model.get_submodule(owner)
            whole = owner and not any(module.children())
            key, kind = (owner, type(module).__name__) if whole else (name, "parameter")
            _, signals, parameters = rows.setdefault(key, (kind, {}, []))
            signals.update(arriving[node])
            parameters.append(named[name])
    wires = [
        Wire(name, kind, _in_words(signals) if any(p.requires_grad for p in used) else "frozen")
        for name, (kind, signals, used) in rows.items()
    ]
    return wires + [
        Wire(ly.name, ly.kind, "not reached") for ly in plan.layers if ly.name not in rows
    ]


def _arriving_signals(plan: Plan) -> dict[Node, dict[tuple[str, str], None]]:
    """For each node, the (rule, sender) pairs whose signals reach its output, as an ordered set."""
    tapped = plan.tapped_nodes()
    arriving: dict[Node, dict[tuple[str, str], None]] = {node: {} for node in plan.flow.nodes}
    for node in plan.flow.outputs:
        arriving[node]["true gradient", ""] = None
    for node in reversed(plan.flow.nodes):
        passed = arriving[node]
        if node in tapped:
            passed = {(f"{plan.taps[tapped[node]].name} at tap", tapped[node].name): None}
        elif node.layer or node.hidden_weights:
            rule = plan.assignment.passing(node.name)
            how = "backprop" if rule.transports or not node.layer else rule.name
            passed = {(f"{how} from", node.name): None}
        for source in node.inputs:
            arriving[source].update(passed)
    return arriving


def _in_words(signals: dict[tuple[str, str], None]) -> str:
    senders: dict[str, list[str]] = {}
    for how, sender in signals:
        senders.setdefault(how, []).append(sender)
    return " + ".join(f"{how} {listing(names, most=2)}".strip() for how, names in senders.items())
