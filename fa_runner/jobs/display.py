"""What a person sees while runs train."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from fa_runner.files import MEMORY_FOLDER
from fa_runner.jobs.notebook_bar import NotebookBar, in_notebook
from fa_runner.jobs.process import is_guest
from fa_runner.store.format import ACCURACY, LOSS, Metric, Scoring, mean_angle

_QUIET_SECONDS = 60  # between two lines of progress in a log


class Display:
    """`brief` is for a sweep, in which each run gets two lines, or under `compare` none."""

    def __init__(self, quiet: bool = False, brief: bool = False) -> None:
        self._console = _console(quiet, stderr=False)
        self._errors = _console(quiet, stderr=True)
        self._bar: progress.Progress | None = None
        self.brief = brief
        self._is_terse = brief and is_guest()
        self._done_before = 0  # the skipped runs that got no line
        self._epochs = 0
        self._spoke_at = time.monotonic()
        self._said: set[str] = set()
        self._runs = self._ended = self._running = 0  # of the sweep
        self._skipped = 0  # of those that have ended, the ones that took no time
        self._has_trained = False
        self._in_workers: dict[int, tuple[int, float]] = {}  # each stack's runs, and share done

    def say(self, text: str, style: str | None = None) -> None:
        self._spoke_at = time.monotonic()
        self._console.print(MEMORY_FOLDER.sub("", text), style=style, soft_wrap=True)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def warn(self, text: str) -> None:
        self._errors.print(MEMORY_FOLDER.sub("", text), style="yellow", soft_wrap=True)

    def wiring(self, wires: Sequence[Mapping[str, str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        columns = [
            key for key in ("layer", "kind", "signal", "kfac") if any(key in w for w in wires)
        ]
        least = 0
        for column in columns:
            # Lines break only between words, so that a name can be copied.
            words = [column, *(word for wire in wires for word in wire.get(column, "").split())]
            least += (longest := max(map(cell_len, words))) + 3
            table.add_column("K-FAC" if column == "kfac" else column, min_width=longest)
        for wire in wires:
            table.add_row(*(wire.get(column, "") for column in columns))
        width = max(least, self._console.width if self._console.is_terminal else 200)
        lines = self._console.render_lines(
            table, self._console.options.update_width(width), pad=False
        )
        self.say("\n".join("".join(part.text for part in line).rstrip() for line in lines))
        self.say("")

    def heading(self, text: str, is_new: bool) -> None:
        """A run that is not new is resumed or trained again, which is always worth a line."""
        if not (self._is_terse and is_new):
            self.say(text + self._place_in_sweep, style="bold")

    def skipped(self, heading: str, status: str) -> None:
        if self._is_terse:
            self._done_before += 1
        else:
            self.say(f"{heading}: already {status}; skipped")

    def _count_skipped(self) -> None:
        if self._done_before:
            self.say(f"Skipped {self._done_before} of {self._ended} runs as already done.")

    @property
    def _place_in_sweep(self) -> str:
        """For a log, which has no bar."""
        return f" ({self._which_runs})" if self._runs > 1 and not self._bar else ""

    @contextlib.contextmanager
    def sweep(self, runs: int) -> Iterator[None]:
        """On a terminal and in a notebook, one bar stands for all the runs."""
        self._runs = runs
        if not (self._console.is_terminal or in_notebook()):
            yield
            self._count_skipped()
            return
        columns = (
            progress.TextColumn("{task.fields[runs]}"),
            progress.BarColumn(16),
            progress.TextColumn("{task.fields[left]}"),
            progress.TextColumn("{task.description}", markup=False),
        )
        kind = NotebookBar if in_notebook() else progress.Progress
        with kind(*columns, console=self._console, transient=True, refresh_per_second=4) as bar:
            self._bar = bar
            bar.add_task("", total=runs, runs="", left="")
            try:
                yield
            finally:
                self._bar = None
        self._count_skipped()

    @contextlib.contextmanager
    def on_runs(self, count: int) -> Iterator[None]:
        """While one run, or a stack of them, is at work."""
        self._running = count
        self._has_trained = False
        self._show(0, description="")
        yield
        self._ended += count
        if not self._has_trained:
            self._skipped += count

    def training(self, epochs: int, steps: int) -> Callable[[int], None]:
        """Gives the function to call with the number of steps that are done."""
        self._epochs = epochs
        self._has_trained = True
        return lambda step: self._show(step / max(1, steps))

    def epoch(self, record: Mapping[str, Any], scoring: Scoring, angle: float | None) -> None:
        epoch = record["epoch"]
        score = scoring.score
        parts = [f"epoch {epoch}/{self._epochs}"]
        if "train/loss" in record:
            parts.append(f"train loss {record['train/loss']:.4g}")
        name = "" if score == ACCURACY else f"{score.name} "
        for split in ("val", "test"):
            if (value := record.get(f"{split}/{score.name}")) is not None:
                parts.append(f"{split} {name}{_shown(value, score)}")
        parts += _other_metrics(scoring, record, "test/")
        line = "  ".join(parts + ([] if angle is None else [f"angle {angle:.1f}°"]))
        self._tell_of_epoch(
            line, not self.brief and (epoch.bit_count() == 1 or epoch == self._epochs)
        )

    def count_from(self, offset: int) -> tuple[int, int]:
        """For a worker's headings: the runs before its own, and all. A bar takes their place."""
        return self._ended + offset, 0 if self._bar else self._runs

    def in_worker(self, stack: int, runs: int, share: float, line: str) -> None:
        self._in_workers[stack] = runs, share
        self._running = sum(runs for runs, _ in self._in_workers.values())
        self._show(sum(runs * share for runs, share in self._in_workers.values()) / self._running)
        if line:
            self._tell_of_epoch(line, is_landmark=False)

    def from_worker(self, stack: int, runs: int, lines: Sequence[Any]) -> None:
        """A stack has ended there. A line is its text, its style, and whether it is said once."""
        for text, style, once in lines:
            if once:
                self.say_once(text)
            else:
                self.say(text, style)
        self._ended += runs
        if self._in_workers.pop(stack, None) is None:
            self._skipped += runs

    def result(self, name: str, result: Mapping[str, Any]) -> None:
        if result.get("stacked", 1) > 1 and not self._is_terse:  # its heading is far above
            self.say(name)
        which = f"{name}: " if self._is_terse else ""
        if result["status"] != "finished":
            self.warn(f"{which}{result['status']}: {result['error']}")
            return
        if not self._is_terse:
            self._tell_scores(result)
        for warning in result.get("warnings", ()):
            self.warn(which + warning)

    def _tell_scores(self, result: Mapping[str, Any]) -> None:
        scoring = Scoring.of_result(result)
        score = scoring.score
        test, val = (result.get(f"{split}_{score.name}") for split in ("test", "val"))
        line = f"finished: test {score.name} {_shown(test, score)}"
        line += "" if val is None else f" (val {_shown(val, score)})"
        line = ", ".join([line, *_other_metrics(scoring, result, "test_")])
        line += f" at epoch {result['best_epoch']}"
        if result["epochs"] < result["config"]["epochs"]:
            line += f", stopped after {result['epochs']}"
        first, last = (
            mean_angle(result[key], result["output_layers"], "gradient")
            for key in ("initial_angles", "angles")
        )
        if any(angles.get("gradient") is None for angles in result["initial_angles"].values()):
            first = None  # a head that starts at zero sends nothing, so the mean would be of others
        if last is not None:
            line += f", angle {'' if first is None else f'{first:.1f}° → '}{last:.1f}°"
        self.say(line, style="green")

    def _tell_of_epoch(self, line: str, is_landmark: bool) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=line)
        elif is_landmark or time.monotonic() - self._spoke_at > _QUIET_SECONDS:
            self.say(line + self._place_in_sweep if self._is_terse else line)

    @property
    def _which_runs(self) -> str:
        first = self._ended + 1
        last = self._ended + self._running
        return f"run{f' {first}' if first == last else f's {first}–{last}'} of {self._runs}"

    def _show(self, share: float, **fields: Any) -> None:
        """The time left is that of the runs so far, for each that is still to do."""
        if self._bar:
            (task,) = self._bar.tasks
            done = self._ended + share * self._running
            if (worked := done - self._skipped) > 0:
                seconds = (task.elapsed or 0) / worked * max(0, self._runs - done)
                fields["left"] = f"{timedelta(seconds=round(seconds))} left"
            runs = self._which_runs if self._runs > 1 else ""
            self._bar.update(task.id, completed=done, runs=runs, **fields)


def _console(quiet: bool, stderr: bool) -> Console:
    """Names and paths are a user's text, never markup. A notebook gets plain lines."""
    return Console(
        markup=False,
        highlight=False,
        emoji=False,
        quiet=quiet,
        stderr=stderr,
        force_jupyter=False,
        force_terminal=False if in_notebook() else None,
    )


def _shown(value: float | None, metric: Metric) -> str:
    unit = f" {metric.unit}" if metric.unit[:1].isalpha() else metric.unit
    return "undefined" if value is None else f"{value:{metric.digits}}{unit}"


def _other_metrics(scoring: Scoring, values: Mapping[str, Any], prefix: str) -> list[str]:
    others = (metric for metric in scoring.metrics[1:] if metric.name != LOSS.name)
    return [f"{it.name} {_shown(values.get(prefix + it.name), it)}" for it in others]
