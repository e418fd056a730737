"""Which rows `fa-report` is asked to show, in which order, and under which names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fa_runner.errors import SetupError, suggestion
from fa_runner.report.names import START, plain_name
from fa_runner.report.rows import Group, Row
from fa_runner.report.text import title


@dataclass(frozen=True)
class Selection:
    """The keys of `only` and `without` are as they were typed, such as `mode` or `model.depth`."""

    only: Mapping[str, Sequence[str]] = field(default_factory=dict)
    without: Mapping[str, Sequence[str]] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_flags(
        cls, only: Sequence[str], without: Sequence[str], rename: Sequence[str]
    ) -> "Selection":
        renamed = dict(_sides(text, "--rename OLD=NEW") for text in rename)
        return cls(_by_key(only, "--only"), _by_key(without, "--without"), renamed)

    def chosen(self, rows: Sequence[Row], tuned: Sequence[str]) -> list[Row]:
        """A rule on which an option has no effect is kept, whatever is asked of that option."""
        groups = [row.group for row in rows]
        kept = list(rows)
        for flag, wanted in (("--only", self.only), ("--without", self.without)):
            for typed, values in wanted.items():
                key = _known_key(flag, typed, groups, tuned)
                _require_values(flag, key, values, groups)
                kept = [
                    row
                    for row in kept
                    if row.group.ignores(key)
                    or any(_has(row.group, key, value) for value in values) == (flag == "--only")
                ]
        if not kept:
            raise SetupError("--only and --without leave no row.")
        return kept

    def rank(self, key: str, group: Group) -> int:
        values = self.only.get(title(key)) or self.only.get(key, ())
        return next((place for place, it in enumerate(values) if _has(group, key, it)), len(values))


def _sides(text: str, form: str) -> tuple[str, str]:
    left, _, right = map(str.strip, text.partition("="))
    if not (left and right):
        raise SetupError(f"'{text}' is not of the form {form}.")
    return left, right


def _by_key(flags: Sequence[str], flag: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in flags:
        key, values = _sides(text, f"{flag} KEY=A,B")
        outside_lists = re.findall(r"(?:\[[^\]]*\]|[^,])+", values)
        found.setdefault(key, []).extend(value.strip() for value in outside_lists)
    return found


def _known_key(flag: str, typed: str, groups: Sequence[Group], tuned: Sequence[str]) -> str:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    by_title = {title(key): key for key in keys}
    key = START if typed == "init_from" else by_title.get(typed, typed)
    if key not in keys:
        raise SetupError(f"{flag}: no run has the key '{typed}'. {suggestion(typed, by_title)}")
    if key in tuned:
        raise SetupError(
            f"{flag}: {typed} is chosen on the validation set. To pick its values, add --tune none."
        )
    return key


def _require_values(flag: str, key: str, values: Sequence[str], groups: Sequence[Group]) -> None:
    having = [group for group in groups if not group.ignores(key)]
    for value in values:
        if not any(_has(group, key, value) for group in having):
            hint = suggestion(value, (group.shown(key) for group in having))
            raise SetupError(f"{flag}: no row has {title(key)}={value}. {hint}")


def _has(group: Group, key: str, typed: str) -> bool:
    """A value may be typed as on fa-run's command line, or as the paper's table prints it."""
    value = group.settings.get(key)
    if type(value) in (int, float):
        try:
            return float(typed) == value
        except ValueError:
            return False
    digest = group.settings["data"][:6] if key == "data" else ""
    spellings = (group.shown(key) or "null", plain_name(group, key), digest)
    return _bare(typed) in map(_bare, filter(None, spellings))


def _bare(text: str) -> str:
    return re.sub(r"[\s\"']", "", text).casefold()
