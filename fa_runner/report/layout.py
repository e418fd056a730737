"""Which settings go down the paper's table and which go across, or get a figure's panels."""

from collections.abc import Sequence
from dataclasses import dataclass

from fa_runner.errors import SetupError, suggestion
from fa_runner.report.comparison import Comparison
from fa_runner.report.names import DATA, MODEL, RULE, adds_to, place_of
from fa_runner.report.rows import Group, grouped
from fa_runner.report.text import title

_CONTROLS = ("BP", "shallow", "untrained")
_MOST_COLUMNS = 8


@dataclass(frozen=True)
class Layout:
    """What `fa-report` was asked for. None leaves the choice to the data."""

    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    values: Sequence[str] | None = None


def swept_keys(comparison: Comparison) -> list[str]:
    """The other keys that half of the rules or more were run at several values of.

    Any that remain make variants of a few rules.
    """
    others = comparison.other_keys
    swept = []
    for key in others:
        # A choice is swept with its options, which the other choices lack.
        own = [it for it in others if it == key or key == f"{it.partition('.')[0]}.name"]
        rest = [*comparison.task_keys, *(it for it in others if it not in own)]
        groups = [g for g in comparison.groups if g.mode not in _CONTROLS or not g.ignores(key)]
        rules = grouped(groups, lambda group: group.mode)
        varying = [rows for rows in rules if adds_to(rest, key, rows)]
        if 2 * len(varying) >= len(rules) and key not in comparison.tuned:
            swept.append(key)
    return swept


def varied(keys: Sequence[str], groups: Sequence[Group]) -> list[str]:
    return [key for key in keys if len({place_of(group, [key]) for group in groups}) > 1]


def axes(comparison: Comparison, layout: Layout) -> tuple[list[str], list[str]]:
    """Every key that tells rows apart goes down or across, so that no cell has two of them."""
    keys = [key for key in (DATA, MODEL, *comparison.columns) if key not in comparison.tuned]
    down, across = (_known(asked or [], keys) for asked in (layout.rows, layout.columns))
    if twice := set(down) & set(across):
        raise SetupError(f"{title(twice.pop())} cannot be in both --rows and --columns.")
    if layout.rows is None and layout.columns is None:
        return _usual_axes(comparison)
    given = [*down, *across]
    groups = comparison.groups
    for key in (RULE, *comparison.task_keys, *comparison.keys_besides(given)):
        if key not in given and (key == RULE or varied([key], groups)):
            (across if layout.columns is None else down).append(key)
    return down, across


def _usual_axes(comparison: Comparison) -> tuple[list[str], list[str]]:
    task = list(comparison.task_keys)
    swept = swept_keys(comparison)
    variants = [key for key in comparison.other_keys if key not in swept]
    blocks: list[str] = []
    while swept and len(columns_of(comparison.groups, [*task, *swept])) > _MOST_COLUMNS:
        blocks.append(swept.pop(0))
    if swept:  # then a data set or model that all share goes into the caption
        task = varied(task, comparison.groups)
    return [*blocks, RULE, *variants], [*task, *swept]


def _known(asked: Sequence[str], keys: list[str]) -> list[str]:
    by_title = {title(key): key for key in keys} | {key: key for key in keys}
    for name in asked:
        if name not in by_title:
            hint = suggestion(name, dict.fromkeys(map(title, keys)))
            raise SetupError(f"'{name}' is tuned, or is the same in all rows. {hint}")
    return list(dict.fromkeys(by_title[name] for name in asked))


def columns_of(groups: Sequence[Group], keys: Sequence[str]) -> list[list[Group]]:
    """A rule that ignores one of the keys stands in each column that fits its other values.

    The first group of a column is the one to name it by.
    """
    columns: list[list[Group]] = []
    for alike in sorted(
        grouped(groups, lambda group: place_of(group, keys)),
        key=lambda alike: sum(map(alike[0].ignores, keys)),
    ):
        heeded = [key for key in keys if not alike[0].ignores(key)]
        fitting = [c for c in columns if place_of(c[0], heeded) == place_of(alike[0], heeded)]
        for column in fitting:
            column += alike
        if not fitting:
            columns.append(list(alike))
    return columns
