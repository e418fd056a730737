"""Weights & Biases. Nothing that goes wrong here may cost a run."""

import contextlib
import netrc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from fa_runner.errors import SetupError, first_line

_CONNECT_SECONDS = 20


def has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    places = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    for place in places:
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if host in netrc.netrc(str(Path(place).expanduser())).hosts:
                return True
    return False


def choose_mode(mode: str) -> str:
    if mode == "auto":
        asked = os.environ.get("WANDB_MODE", "").lower()
        if asked in ("offline", "dryrun", "disabled"):
            return "disabled" if asked == "disabled" else "offline"
        return "online" if has_credentials() else "offline"
    if mode == "online" and not has_credentials():
        raise SetupError(
            "wandb.mode=online needs a key. Run `wandb login`, set WANDB_API_KEY, or use "
            "wandb.mode=offline."
        )
    return mode


class Tracker:
    _unreachable = False  # one timeout is enough for a whole sweep

    def __init__(
        self, settings: Mapping[str, Any], directory: Path, warn: Callable[[str], None]
    ) -> None:
        self._settings, self._directory, self._warn = settings, directory, warn
        self._run: Any = None

    def start(self, **identity: Any) -> None:
        mode = choose_mode(self._settings["mode"])
        if mode == "online" and not Tracker._unreachable:
            with self._guarded("cannot be reached, so it logs offline"):
                self._init("online", resume="allow", **identity)
            Tracker._unreachable = self._run is None
        if mode != "disabled" and self._run is None:
            with self._guarded("cannot start, so this run is not logged there"):
                self._init("offline", **identity)

    def log(self, record: Mapping[str, Any]) -> None:
        if self._run:
            with self._guarded("has stopped logging this run"):
                known = {k: v for k, v in record.items() if v is not None and k != "step"}
                # An offline run that is resumed would count from 0 again.
                self._run.log(known, step=record["step"])

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if self._run:
            import wandb

            with self._guarded("did not take the table"):
                table = wandb.Table(list(columns), [list(r) for r in rows], allow_mixed_types=True)
                self._run.log({name: table})

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        run, self._run = self._run, None
        if run:
            with self._guarded("did not close this run"):
                run.summary.update(dict(summary))
                run.finish(exit_code=exit_code)

    def _init(self, mode: Any, **identity: Any) -> None:
        # Error reports would use the network even in offline mode.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            mode=mode,
            project=self._settings["project"],
            entity=self._settings["entity"],
            tags=[str(tag)[:64] for tag in self._settings["tags"]],
            dir=self._directory,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",
                init_timeout=_CONNECT_SECONDS,
                disable_git=mode != "online",
                x_disable_stats=mode != "online",
                x_disable_meta=mode != "online",
                x_save_requirements=False,
            ),
            **identity,
        )

    @contextlib.contextmanager
    def _guarded(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            self._warn(f"W&B {consequence}: {first_line(error)}")
