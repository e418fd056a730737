"""Which hooks serve which kind of rule, and the set of them that one model needs."""

from typing import Any

from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.graph.dataflow import Node, downstream, upstream
from fa_runner.hooks.context import Context, Family, Stateful
from fa_runner.hooks.families.backprop import BackpropFamily
from fa_runner.hooks.families.heads import HeadFamily
from fa_runner.hooks.families.layerwise import Cut, LayerwiseFamily
from fa_runner.hooks.families.tapped import DirectFamily
from fa_runner.hooks.families.thinned import ThinnedFamily
from fa_runner.hooks.families.whole_pass import WholePassFamily
from fa_runner.layers.base import Layer
from fa_runner.layers.kinds import Linear
from fa_runner.rules import BP, AugLocal, Shallow
from fa_runner.rules.base import DirectRule, LayerwiseRule, Rule
from fa_runner.rules.pass_rule import PassRule
from fa_runner.rules.tap_rule import TapRule

FAMILIES: dict[type[Rule], type[Family]] = {
    BP: BackpropFamily,
    Shallow: Family,
    LayerwiseRule: LayerwiseFamily,
    DirectRule: DirectFamily,
    TapRule: HeadFamily,
    AugLocal: ThinnedFamily,
    PassRule: WholePassFamily,
}


def family_of(rule: Rule) -> type[Family]:
    for ancestor in type(rule).__mro__:
        if ancestor in FAMILIES:
            return FAMILIES[ancestor]
    raise SetupError(
        f"{rule.name} says nothing of how gradients are made, so backprop would make them. "
        "Derive it from DirectRule, LayerwiseRule, TapRule or PassRule."
    )


class Families:
    """One `Family` for each rule in the plan, and a `Cut` for each layer that passes no signal."""

    def __init__(self, context: Context) -> None:
        self._context = context
        plan = context.plan
        # Taps come first: one on a layer's input has to see it before the layer detaches it.
        rules = dict.fromkeys(
            [*plan.taps.values(), *plan.assignment.rules(), plan.assignment.inner]
        )
        self.by_rule = {rule: family_of(rule)(rule, context) for rule in rules}
        self._each = list(self.by_rule.values())  # torch 2.9 cannot compile a loop over the dict
        self.main = self.by_rule[plan.assignment.default]
        self.cuts = [Cut(layer, context) for layer in plan.cut_layers()]
        self.feedback = context.feedback
        self.links = list(dict.fromkeys(self.feedback.values()))

    def install(self) -> list[Any]:
        parts: list[Family | Cut] = [*self.by_rule.values(), *self.cuts]
        handles = [handle for part in parts for handle in part.install()]
        features = self._context.features
        return handles + features.install() if features else handles

    def begin_pass(self) -> None:
        self.follow_model()
        for family in self._each:
            family.begin_pass()

    def follow_model(self) -> None:
        self._context.follow_model()
        for family in self._each:
            family.follow_model()

    def parameters(self) -> dict[str, nn.Parameter]:
        named = {f.name: f.matrix for f in self.links if isinstance(f.matrix, nn.Parameter)}
        return named | {
            k: p for family in self.by_rule.values() for k, p in family.parameters().items()
        }

    def modules(self) -> dict[str, nn.Module]:
        with_heads = (family for family in self._each if isinstance(family, HeadFamily))
        return {name: module for family in with_heads for name, module in family.modules.items()}

    def stateful(self) -> dict[str, Stateful]:
        named: dict[str, Stateful] = {
            link.name: link for link in self.links if not self._context.is_elsewhere(link)
        }
        return named | {
            k: s for family in self.by_rule.values() for k, s in family.stateful().items()
        }

    def state_bytes(self) -> int:
        """Without a first layer's B, which serves only a gradient at the model's input."""
        learning = (
            n for n in self._context.plan.flow.nodes if n.weighted or n.reads or n.parameter
        )
        passing = {node.layer.weight_identity for node in downstream(learning) if node.layer}
        idle = [
            link for link in self.links if link.layer and link.layer.weight_identity not in passing
        ]
        parts = (part for part in self.stateful().values() if part not in idle)
        return sum(t.nbytes for part in parts for t in part.state_dict().values() if t.ndim)

    def weights_and_feedback(self) -> dict[Layer, tuple[Tensor, Tensor]]:
        """A layerwise rule has a B for each W. Between two taps, W_l stands beside B_lᵀ B_(l−1)."""
        plan = self._context.plan
        feedback = self.feedback
        by_weight = {link.layer.weight_identity: link for link in self.links if link.layer}
        pairs = {
            layer: (layer.weight, by_weight[layer.weight_identity].effective())
            for layer in plan.layers
            if layer.weight_identity in by_weight and layer.name in feedback
        }
        tapped = plan.tapped_nodes()

        def stops(node: Node) -> bool:
            return node.weighted or node in tapped

        for node in plan.flow.nodes:
            if not isinstance(node.layer, Linear) or node.layer in pairs:
                continue
            below, above = (
                [*filter(stops, walk([node], stops))] for walk in (upstream, downstream)
            )
            taps = [tapped[n] for n in below + above if n in tapped and tapped[n].name in feedback]
            if len(below) == 1 and len(above) <= 1 and len(taps) == len(below + above):
                lower, *upper = (feedback[tap.name].effective().flatten(1) for tap in taps)
                sign = getattr(plan.taps[taps[0]], "output_sign", 1)
                product = upper[0].T @ lower if upper else sign * lower
                pairs[node.layer] = node.layer.as_matrix(node.layer.weight)[0], product
        return pairs
