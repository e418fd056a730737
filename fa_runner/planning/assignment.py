"""Which rule serves which part of the model."""

import copy
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from fa_runner import rules
from fa_runner.errors import SetupError, listing, suggestion
from fa_runner.options import declared
from fa_runner.rules.base import Rule

Mode = str | Rule | type[Rule]
BUILT_IN: dict[str, type[Rule]] = {
    rule.name.lower(): rule
    for rule in vars(rules).values()
    if isinstance(rule, type) and issubclass(rule, Rule)
}


def make_rule(mode: Mode, options: Mapping[str, Any]) -> Rule:
    if isinstance(mode, Rule):
        if options:
            raise SetupError(f"Give {', '.join(options)} to {type(mode).__name__}(...) itself.")
        return copy.deepcopy(mode)
    if isinstance(mode, str) and mode.lower() in BUILT_IN:
        mode = BUILT_IN[mode.lower()]
    if not (isinstance(mode, type) and issubclass(mode, Rule)):
        names = [rule.name for rule in BUILT_IN.values()]
        raise SetupError(f"Unknown mode {mode!r}. {suggestion(mode, names)}")
    known = declared(mode)
    for option in options:
        if option not in known and option in declared(Rule):
            raise SetupError(
                f"{mode.name} does not take '{option}'. Its __init__ must take **options, and pass "
                "them on to that of its base class."
            )
        if option not in known:
            raise SetupError(f"{mode.name} has no option '{option}'. {suggestion(option, known)}")
    return mode(**options)


def default_inner(main: object, in_parts: bool) -> str:
    """The papers that cut a model into parts use backprop inside each."""
    return getattr(main, "default_inner", None) or ("BP" if in_parts else "FA")


class Assignment:
    def __init__(
        self,
        default: Rule,
        patterns: Mapping[str, Mode],
        inner: Mode | None,
        names: Iterable[str],
        parts: int | None = None,
    ) -> None:
        self.default = default
        self._named = {default.name.lower(): default}
        self._patterns = {pattern: self._rule(mode) for pattern, mode in patterns.items()}
        tapped = [rule.name for rule in self.rules() if rule.tapped]
        self.parts = parts if tapped else None
        if self.parts and len(tapped) > 1:
            raise SetupError(
                f"parts needs one rule for all taps, and there are {listing(tapped)}. "
                "Name the taps in its place, unless this is a pipeline."
            )
        self.inner = self._rule(inner or default_inner(default, bool(self.parts)))
        if not self.inner.is_layerwise:
            raise SetupError(
                f"inner must be BP or a layerwise rule, not {self.inner.name}. "
                "Choose one such as FA, or leave inner out."
            )
        for rule in self._patterns.values():
            if rule.owns_pass and rule is not default:
                raise SetupError(
                    f"{rule.name} owns the whole pass, so it cannot serve a part. "
                    "Use it for the whole model, or name a rule such as FA or DFA in layers."
                )
            if default.owns_pass and rule.tapped and rule is not default:
                raise SetupError(
                    f"{default.name} owns the whole pass, and has no place for {rule.name}. "
                    f"Take {rule.name} out of layers."
                )
        names = list(names)
        for pattern in patterns:
            if not any(_matches(name, pattern) for name in names):
                raise SetupError(
                    f"'{pattern}' names no part of the model. {suggestion(pattern, names)}"
                )

    def __getitem__(self, name: str) -> Rule:
        """The rule of a layer or parameter. Of the patterns that match, the longest wins."""
        matching = [pattern for pattern in self._patterns if _matches(name, pattern)]
        return self._patterns[max(matching, key=len)] if matching else self.default

    def is_named(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self._patterns)

    def accepted(self) -> list[str]:
        """The patterns of the parts that use backprop."""
        return [pattern for pattern, rule in self._patterns.items() if rule.uses_transposed_weights]

    def accept_backprop(self, name: str) -> None:
        self._patterns[name] = self._rule("BP")

    def passing(self, name: str) -> Rule:
        """The rule by which a signal that reaches this layer goes on to its input."""
        rule = self[name]
        return rule if rule.is_layerwise else self.inner

    @property
    def is_backprop(self) -> bool:
        return all(rule.uses_transposed_weights for rule in self.rules())

    @property
    def float32_rule(self) -> Rule | None:
        """The first that `needs_float32`."""
        return next((rule for rule in self.rules() if rule.needs_float32), None)

    def rules(self) -> list[Rule]:
        return list(dict.fromkeys([self.default, *self._patterns.values()]))

    def refused_limits(self) -> list[tuple[Rule, str]]:
        """The hardware limits that are set, each with a rule in which nothing could meet it."""
        # A gradient at a block's input crosses the inner rule's feedback.
        rules = (
            r for r in self.rules() if not r.needs_blocks or self.inner.uses_transposed_weights
        )
        return [(r, name) for r in rules for name in sorted(r.refuses) if getattr(r.limits, name)]

    def _rule(self, mode: Mode) -> Rule:
        """A rule that is only named runs on the same hardware as the main one."""
        rule = make_rule(mode, {})
        if isinstance(mode, Rule):
            return rule
        rule.limits = rule.limits.under(self.default.limits)
        return self._named.setdefault(rule.name.lower(), rule)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
