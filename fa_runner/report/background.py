"""Drawing the figures in a second process, which loads matplotlib while the first loads torch."""

import contextlib
import multiprocessing
import signal
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

Files = dict[str, bytes]


class Drawing:
    """Outside a `with`, or if that process is lost, the figures are drawn in this one."""

    def __init__(self) -> None:
        self._pipe: Connection | None = None

    def __enter__(self) -> "Drawing":
        # Forking is safe only on Linux, and before torch has started any thread.
        if sys.platform == "linux" and "torch" not in sys.modules:
            self._pipe, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("fork")
            self._process = context.Process(target=_serve, args=(theirs, self._pipe))
            with contextlib.closing(theirs):
                self._process.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._pipe:
            self._pipe.close()
            self._process.kill()
            self._process.join()

    def render(self, charts: Sequence[Any]) -> list[Files]:
        if self._pipe:
            with contextlib.suppress(EOFError, OSError):
                self._pipe.send(charts)
                return self._pipe.recv()
        from fa_runner.report.draw import render

        return list(map(render, charts))


def _serve(pipe: Connection, other_end: Connection) -> None:
    """It ends when the pipe closes, so also after its parent was killed."""
    other_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(Exception):  # the parent will meet the same error, and can report it
        import joblib

        from fa_runner.report import draw

        draw.load_backends()
        charts = pipe.recv()
        workers = max(1, min(len(charts), joblib.cpu_count()))
        with multiprocessing.get_context("fork").Pool(workers) as pool:
            pipe.send(pool.map(draw.render, charts, chunksize=1))
