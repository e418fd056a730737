"""What `compare` and `read` return: the runs under some folders, as frames and figures."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from fa_runner.config.hydra_compat import hydra_restored
from fa_runner.errors import SetupError
from fa_runner.report import captions, tables
from fa_runner.report.charts import Chart, charts
from fa_runner.report.comparison import compare
from fa_runner.report.publish import html_table
from fa_runner.report.rows import as_shown
from fa_runner.store.format import flatten
from fa_runner.store.runs import Found, Run, find_runs

_NAMING = ("mode", "dataset", "model", "seed", "lr")


def read(folder: str | PathLike[str], *others: str | PathLike[str]) -> "Results":
    """The comparison of the runs under these folders, as `fa-report` makes it. Writes nothing."""
    return Results([Path(it).expanduser().absolute() for it in (folder, *others)])


class Figure:
    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self.caption = chart.caption

    def save(self, path: str | PathLike[str]) -> None:
        suffix = Path(path).suffix.lower().removeprefix(".")
        if suffix not in self._files:
            raise SetupError(f"A figure is saved as .png or .pdf, not as {Path(path).name}.")
        Path(path).write_bytes(self._files[suffix])

    @cached_property
    def _files(self) -> dict[str, bytes]:
        from fa_runner.report.draw import render  # matplotlib takes a while to import

        return render(self._chart)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self._files["png"], {"width": 480 if len(self._chart.panels) == 1 else 768}

    def __repr__(self) -> str:
        return f"<Figure: {self.caption}>"


class Results:
    """`table` has the rows of comparison.csv, `runs` one row for each run, and `history` their
    logs. `figures` are by name. Without folders, as after a dry run, all are empty.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        tune: Sequence[str] | None = None,
        asked_for: Sequence[Path] = (),
    ) -> None:
        found = _runs_under(folders)
        found.asked_for = list(asked_for)
        self.folders = list(folders)
        self._runs = list(map(as_shown, found.runs))
        self.runs = pd.DataFrame(map(_row_of, self._runs))
        self.table = pd.DataFrame()
        self.caption = "Nothing was trained."
        self.notes: list[str] = []
        self.figures: dict[str, Figure] = {}
        self._text = self.caption
        self._html = self.caption
        if found.runs:
            with hydra_restored():  # a caption says what differs from our own configs
                self._compare(found, tune)

    def _compare(self, found: Found, tune: Sequence[str] | None) -> None:
        if tune is None:
            tune = [key for run in found.runs for key in run.result["config"].get("tune", [])]
        comparison = compare(found, list(dict.fromkeys([*tune, *found.searched_keys])))
        winners = {run.folder for group in comparison.groups for run in group.finished}
        self.runs["in_table"] = [run.folder in winners for run in self._runs]
        header, rows = tables.data_table(comparison)
        cells = [[float("nan") if cell is None else cell for cell in row] for row in rows]
        self.table = pd.DataFrame(cells, columns=header)
        accuracies = self.table.filter(regex=r"^(test|val)_accuracy(_std)?$")
        if self.table.n.any() and accuracies.isna().all(axis=None):  # as in a regression
            self.table = self.table.drop(columns=accuracies.columns)
        self.caption = captions.caption(comparison)
        self.notes = list(captions.notes(comparison))
        self.figures = {chart.name: Figure(chart) for chart in charts(comparison)}
        header, rows = tables.text_table(comparison)
        lines = pd.DataFrame(rows, columns=header).to_string(index=False)
        self._text = "\n".join([lines, self.caption, *self.notes])
        self._html = html_table(comparison)

    @cached_property
    def history(self) -> pd.DataFrame:
        return pd.DataFrame(_names(run) | record for run in self._runs for record in run.metrics)

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return self._text


def _runs_under(folders: Sequence[Path]) -> Found:
    for folder in folders:
        if not folder.is_dir():
            raise SetupError(f"{folder} is not a folder.")
    found = find_runs(folders)
    if folders and not found.runs:
        cause = found.warnings[0] if found.warnings else "Give the output_dir of a comparison."
        raise SetupError(f"No runs under {', '.join(map(str, folders))}. {cause}")
    return found


def _names(run: Run) -> dict[str, Any]:
    return {"run": run.folder.name} | {key: run.result.get(key) for key in _NAMING}


def _row_of(run: Run) -> dict[str, Any]:
    """The single values of its result.json, its costs, and its settings."""
    single = {key: it for key, it in run.result.items() if not isinstance(it, dict | list)}
    costs = flatten(run.result.get("cost") or {}, "cost.")
    row = _names(run) | {"status": run.status} | single | costs | {"folder": str(run.folder)}
    return row | flatten(run.result["config"], "config.")
