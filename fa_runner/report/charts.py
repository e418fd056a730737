"""What a figure shows, as plain numbers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from fa_runner.report.comparison import Comparison
from fa_runner.report.groups import Group, Spread, grouped
from fa_runner.report.names import display_name

MOST_PANELS, MOST_LINES = 16, 28
TASK_KEYS = ("dataset.name", "model.name", "data")


@dataclass
class Line:
    mode: str
    label: str
    points: list[tuple[float, Spread]]
    apart: Spread | None = None  # at the value null, which has no place on the axis


@dataclass
class Panel:
    title: str
    y_label: str
    lines: list[Line]
    ticks: list[str] | None = None  # names for x = 0, 1, 2, …
    may_be_log: bool = False


@dataclass
class Chart:
    name: str
    caption: str
    x_label: str
    x_axis: Literal["count", "values"] = "count"
    of_angles: bool = False
    panels: list[Panel] = field(default_factory=list)

    def tasks(
        self, groups: list[Group], keys: tuple[str, ...] = TASK_KEYS, most: int = MOST_LINES
    ) -> Iterator[tuple[str, list[Group]]]:
        """The title and the groups of each panel. The caption says if any are left out."""
        tasks = grouped(
            (group for group in groups if group.finished),
            lambda group: (group.metric, *map(group.settings.get, keys)),
        )
        if len(tasks) > MOST_PANELS or any(len(members) > most for members in tasks):
            self.caption += f" At most {MOST_PANELS} panels and {MOST_LINES} lines are drawn."
        for members in tasks[:MOST_PANELS]:
            names = [display_name(k, members[0].settings[k]) for k in keys if k != "data"]
            yield ", ".join(names), members[:most]


def legend(comparison: Comparison, group: Group, *leaving_out: str) -> str:
    rest = comparison.label(group, (*TASK_KEYS, *leaving_out)).removeprefix(group.mode)
    return display_name("mode.name", group.mode) + rest
