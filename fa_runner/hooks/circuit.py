"""The paths that a plan calls for, one for each rule."""

from typing import Any

from torch import nn

from fa_runner.errors import SetupError
from fa_runner.hooks.cut import Cut
from fa_runner.hooks.direct import DirectPath
from fa_runner.hooks.heads import HeadPath
from fa_runner.hooks.layerwise import LayerwisePath
from fa_runner.hooks.path import Board, Path, Stateful
from fa_runner.hooks.whole_pass import WholePassPath
from fa_runner.rules import BP, Shallow
from fa_runner.rules.base import DirectRule, LayerwiseRule, Rule
from fa_runner.rules.pass_rule import PassRule
from fa_runner.rules.tap_rule import TapRule

FAMILIES: dict[type[Rule], type[Path]] = {
    BP: Path,
    Shallow: Path,
    LayerwiseRule: LayerwisePath,
    DirectRule: DirectPath,
    TapRule: HeadPath,
    PassRule: WholePassPath,
}


def family_of(rule: Rule) -> type[Path]:
    for ancestor in type(rule).__mro__:
        if ancestor in FAMILIES:
            return FAMILIES[ancestor]
    raise SetupError(
        f"{rule.name} says nothing of how gradients are made, so backprop would make them. "
        "Derive it from DirectRule, LayerwiseRule, TapRule or PassRule."
    )


class Circuit:
    def __init__(self, board: Board) -> None:
        self._board, plan = board, board.plan
        # Taps come first: one on a layer's input has to see it before the layer detaches it.
        rules = dict.fromkeys(
            [*plan.taps.values(), *plan.assignment.rules(), plan.assignment.inner]
        )
        self.paths = {rule: family_of(rule)(rule, board) for rule in rules}
        self._each = list(self.paths.values())  # torch 2.9 cannot compile a loop over the dict
        self.main = self.paths[plan.assignment.default]
        self.cuts = [Cut(layer, board) for layer in plan.cut_layers()]
        self.feedback = board.feedback
        self.links = list(dict.fromkeys(self.feedback.values()))

    def install(self) -> list[Any]:
        parts: list[Path | Cut] = [*self.paths.values(), *self.cuts]
        return [handle for part in parts for handle in part.install()]

    def begin_pass(self) -> None:
        self.follow_model()
        for path in self._each:
            path.begin_pass()

    def follow_model(self) -> None:
        self._board.follow_model()
        for path in self._each:
            path.follow_model()

    def parameters(self) -> dict[str, nn.Parameter]:
        named = {f.name: f.matrix for f in self.links if isinstance(f.matrix, nn.Parameter)}
        return named | {k: p for path in self.paths.values() for k, p in path.parameters().items()}

    def stateful(self) -> dict[str, Stateful]:
        named: dict[str, Stateful] = {link.name: link for link in self.links}
        return named | {k: s for path in self.paths.values() for k, s in path.stateful().items()}
