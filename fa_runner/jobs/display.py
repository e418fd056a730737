"""What a person sees of one run."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from fa_runner.results import mean_angle

_SHOWN = ("train/loss", "val/accuracy", "test/accuracy")


class Display:
    def __init__(self, quiet: bool = False) -> None:
        # Names and paths are a user's text, never markup.
        self._console = Console(markup=False, highlight=False, emoji=False, quiet=quiet)
        self._errors = Console(markup=False, highlight=False, emoji=False, quiet=quiet, stderr=True)
        self._bar: progress.Progress | None = None
        self._epochs = 0

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)

    def warn(self, text: str) -> None:
        self._errors.print(text, style="yellow", soft_wrap=True)

    def wiring(self, wires: Sequence[Mapping[str, str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        columns = [
            key for key in ("layer", "kind", "signal", "kfac") if any(key in w for w in wires)
        ]
        for column in columns:
            table.add_column("K-FAC" if column == "kfac" else column, overflow="fold")
        for wire in wires:
            table.add_row(*(wire.get(column, "") for column in columns))
        self._console.print(table, width=None if self._console.is_terminal else 200, crop=False)

    @contextlib.contextmanager
    def training(self, epochs: int, steps: int) -> Iterator[Callable[[int], None]]:
        """Gives the function to call with the number of steps that are done."""
        self._epochs = epochs
        if not self._console.is_terminal:
            yield lambda step: None
            return
        columns = (
            progress.BarColumn(24),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
        )
        with progress.Progress(
            *columns, console=self._console, transient=True, refresh_per_second=4
        ) as bar:
            self._bar, task = bar, bar.add_task("", total=steps)
            try:
                yield lambda step: bar.update(task, completed=step)
            finally:
                self._bar = None

    def epoch(self, record: Mapping[str, Any], angle: float | None) -> None:
        keys = (
            _SHOWN
            if record["test/accuracy"] is not None
            else ("train/loss", "val/loss", "test/loss")
        )
        parts = [f"epoch {record['epoch']}/{self._epochs}"]
        for key in filter(record.__contains__, keys):
            split, _, kind = key.partition("/")
            parts.append(
                f"{split} loss {record[key]:.4g}"
                if kind == "loss"
                else f"{split} {record[key]:.2f}%"
            )
        line = "  ".join(parts + ([] if angle is None else [f"angle {angle:.1f}°"]))
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=line)
        else:
            self.say(line)

    def result(self, result: Mapping[str, Any]) -> None:
        if result["status"] != "finished":
            self.warn(f"{result['status']}: {result['error']}")
            return
        accuracy = result["test_accuracy"]
        score = (
            f"loss {result['test_loss']:.4g}" if accuracy is None else f"accuracy {accuracy:.2f}%"
        )
        line = f"finished: test {score} at epoch {result['best_epoch']}"
        first, last = (
            mean_angle(result[key], result["output_layers"], "gradient")
            for key in ("initial_angles", "angles")
        )
        if last is not None:
            line += f", hidden-layer angle {'' if first is None else f'{first:.1f}° → '}{last:.1f}°"
        self.say(line, style="green")
