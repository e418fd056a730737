"""The progress bar in a notebook. Rich's own would need ipywidgets there."""

import html
import importlib
import sys
import time
import warnings
from contextlib import suppress
from typing import Any

from rich import progress

_SECONDS_BETWEEN_DRAWINGS = 0.25


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def import_tqdm_quietly() -> None:
    """Optuna imports it, and it would ask for ipywidgets for a bar that is never shown."""
    if in_notebook() and "tqdm.auto" not in sys.modules:
        with warnings.catch_warnings(), suppress(ImportError):
            warnings.filterwarnings("ignore", "IProgress not found")
            importlib.import_module("tqdm.auto")


class NotebookBar(progress.Progress):
    """One output of the cell, which is drawn again in its place."""

    def start(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)
        self._drawn_at = 0.0

    def stop(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)

    def refresh(self) -> None:
        if time.monotonic() - self._drawn_at < _SECONDS_BETWEEN_DRAWINGS:
            return
        self._drawn_at = time.monotonic()
        (task,) = self.tasks
        words = " · ".join(filter(None, [*task.fields.values(), task.description]))
        bar = f'<progress value="{task.completed:.3f}" max="{task.total}"></progress>'
        content = {"text/html": f"{bar} {html.escape(words)}", "text/plain": words}
        self._output.update(content, raw=True)

    def update(self, *task: Any, **fields: Any) -> None:
        super().update(*task, **fields)
        self.refresh()
