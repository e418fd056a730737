"""Which signal each layer gets, in words, read from the same plan that places the hooks."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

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


@dataclass
class SeenSignals:
    """What the steps of a rule that owns its pass have shown, since no plan can know it."""

    own: set[Tensor] = field(default_factory=set)  # parameters that it has given a gradient itself
    by_autograd: set[Tensor] | None = None  # and those that `backward` has reached, once known
    through_blocks: set[str] = field(default_factory=set)  # taps that a block's gradient reaches


def describe_wiring(model: nn.Module, plan: Plan, seen: SeenSignals) -> list[Wire]:
    arriving = _arriving_signals(plan, seen)
    rule = plan.assignment.default
    gives_its_own = rule.owns_pass and not (rule.tapped or rule.per_layer)
    signals: dict[tuple[str, str], Signals] = {}
    for node in plan.flow.nodes:
        for name, kind, parameters in _parts(model, node):
            reaching = signals.setdefault((name, kind), {})
            trained = {parameter for parameter in parameters if parameter.requires_grad}
            expected = gives_its_own and seen.by_autograd is None
            if trained & seen.own or (trained and expected):
                reaching[f"{rule.name}'s own gradient", ""] = None
            if trained and not expected:
                is_reached = seen.by_autograd is None or trained & seen.by_autograd
                reaching.update((is_reached and arriving[node]) or {_NONE: None})
    for layer in plan.layers:
        signals.setdefault((layer.name, layer.kind), {("not reached", ""): None})
    wires = [Wire(*part, _in_words(found) or "frozen") for part, found in signals.items()]
    return wires if rule.freezes_after is None else [_with_epochs(wire, plan) for wire in wires]


def _with_epochs(wire: Wire, plan: Plan) -> Wire:
    rule = plan.assignment.default
    is_early = plan.assignment[wire.layer] is rule and wire.layer not in plan.output_layers
    if wire.signal in ("frozen", "not reached") or (is_early and not rule.freezes_after):
        return replace(wire, signal="frozen" if is_early else wire.signal)
    when = "up to" if is_early else "after"
    return replace(wire, signal=f"{wire.signal}, {when} epoch {rule.freezes_after}")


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


def _arriving_signals(plan: Plan, seen: SeenSignals) -> dict[Node, Signals]:
    """What reaches each node's output."""
    tapped = plan.tapped_nodes()
    cut = set(plan.cut_layers())
    inner_rule = plan.assignment.inner
    inner = "backprop" if inner_rule.uses_transposed_weights else inner_rule.name
    arriving: dict[Node, Signals] = {node: {} for node in plan.flow.nodes}
    names = [tap.name for tap in plan.taps]
    is_planned = seen.by_autograd is None and plan.assignment.default.needs_blocks
    through_blocks = names if is_planned else seen.through_blocks
    at_states = " at the rule's states" if through_blocks else ""
    for node in plan.flow.outputs:
        arriving[node][f"true gradient{at_states}", ""] = None
    for node in reversed(plan.flow.nodes):
        is_hidden = node.layer and node.name not in plan.output_layers
        if is_hidden and plan.assignment[node.name].per_layer:
            arriving[node] = {(f"{plan.assignment[node.name].name}'s own signal", ""): None}
        passed = arriving[node]
        if node in tapped:
            tap = tapped[node]
            through = f" (by {inner} through a block)" if tap.name in through_blocks else ""
            signal = plan.taps[tap].signal_name(tap.name == names[-1])
            passed = {(f"{signal}{through} at tap", tap.name): None}
        elif node.layer in cut:
            passed = {}
        elif node.layer or node.hidden_weights:
            rule = plan.assignment.passing(node.name)
            how = "backprop" if rule.uses_transposed_weights or not node.layer else rule.name
            passed = {(f"{how} from", node.name): None}
        for source in node.inputs:
            arriving[source].update(passed)
    return arriving


def _in_words(signals: Signals) -> str:
    senders: dict[str, list[str]] = {}
    for how, sender in [pair for pair in signals if pair != _NONE] or signals:
        senders.setdefault(how, []).append(sender)
    # The senders were found from the output down, and the nearest say the most.
    named = (f"{how} {listing(names[::-1], most=2)}" for how, names in senders.items())
    return " + ".join(map(str.strip, named))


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
