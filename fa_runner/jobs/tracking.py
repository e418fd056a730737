"""Weights & Biases. Nothing that goes wrong here may cost a run."""

import contextlib
import netrc
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from fa_runner.errors import SetupError, first_line
from fa_runner.jobs.process import importing, is_guest

_SUMMARY = ("status", "error", "seconds_per_epoch", "test_", "val_")
# Our defaults for W&B's settings, where the user has not set them.
_DEFAULTS = {"project": "fa-runner", "init_timeout": 20, "finish_timeout": 30, "console": "off"}
Record = Mapping[str, Any]


class Tracker:
    _unreachable = False  # one timeout is enough for a whole sweep

    def __init__(self, options: Record, directory: Path, warn: Callable[[str], None]) -> None:
        self._options = options
        self._directory = directory
        self._warn = warn
        self._run: Any = None

    @property
    def id(self) -> str | None:
        return self._run and self._run.id

    @property
    def serves_an_agent(self) -> bool:
        return under_agent() and self._options["mode"] != "disabled"

    def start(self, name: str, *, alone: bool, history: Sequence[Record], **identity: Any) -> None:
        """`history` is what the run logged before it was stopped."""
        if self._options["mode"] == "disabled":
            return
        self._finish({}, exit_code=255)  # a run that goes back to its checkpoint starts again
        with self._guarded("cannot start, so this run is not logged there"):
            own = own_settings()
            mode = choose_mode(self._options["mode"], own)
            identity |= {"name": name, "group": own.run_group or identity.get("group")}
            if alone:  # many runs cannot share a name or an id
                identity |= {"name": own.run_name or name, "id": own.run_id or identity["id"]}
            if mode not in ("offline", "disabled") and not Tracker._unreachable:
                with self._guarded("cannot be reached, so it logs offline"):
                    self._init(mode, own, resume="allow", **identity)
                if self._run is None:
                    Tracker._unreachable = True
                    identity["id"] = secrets.token_hex(8)  # W&B still holds on to the other
            if mode != "disabled" and self._run is None:
                self._init("offline", own, **identity)
            # A server that resumes the run has the earlier steps already.
            known_up_to = self._run.step if self._run and history else 0
            for record in history:
                if record["step"] >= known_up_to:
                    self.log(record)

    def log(self, record: Record) -> None:
        if self._run:
            with self._guarded("has stopped logging this run"):
                known = {k: v for k, v in record.items() if v is not None and k != "step"}
                self._run.log(known, step=record["step"])

    def close(self, result: Record) -> None:
        summary = {key: value for key, value in result.items() if key.startswith(_SUMMARY)}
        self._finish(summary, {"finished": 0, "interrupted": 255}.get(result["status"], 1))

    def publish(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """A sweep's table, as a run of its own."""
        self.start(name, alone=False, history=(), id=secrets.token_hex(8), job_type="comparison")
        if self._run:
            import wandb

            with self._guarded("did not take the table"):
                table = wandb.Table(list(columns), [list(r) for r in rows], allow_mixed_types=True)
                self._run.log({"comparison": table})
        self._finish({}, exit_code=0)

    def _finish(self, summary: Record, exit_code: int) -> None:
        run = self._run
        self._run = None
        if run:
            with self._guarded("did not close this run"):
                run.summary.update(dict(summary))
                folder = run.settings.sync_dir
                try:
                    run.finish(exit_code=exit_code)
                except TimeoutError:
                    Tracker._unreachable = True
                    self._warn(
                        f"W&B does not answer, so it logs offline. Later: wandb sync {folder}"
                    )

    def _init(self, mode: Any, own: Any, **identity: Any) -> None:
        import wandb

        told = own.model_fields_set
        options = self._options
        directory = Path(own.root_dir) if "root_dir" in told else self._directory
        # A resumed run logs its history again, and two folders would sync over each other.
        for earlier in directory.glob(f"wandb/offline-run-*-{identity['id']}"):
            shutil.rmtree(earlier, ignore_errors=True)
        offline = mode == "offline"
        defaults: dict[str, Any] = _DEFAULTS | {
            "x_save_requirements": False,
            **dict.fromkeys(("disable_git", "x_disable_stats", "x_disable_meta"), offline),
        }
        settings = {key: value for key, value in defaults.items() if key not in told}
        settings |= {key: options[key] for key in ("project", "entity") if options[key]}
        tags = [*(own.run_tags or ()), *(str(tag)[:64] for tag in options["tags"])]
        self._run = wandb.init(
            mode=mode,
            tags=list(dict.fromkeys(tags)),
            dir=directory,
            reinit="create_new",
            settings=wandb.Settings(silent=True, finish_timeout_raises=True, **settings),
            **identity,
        )

    @contextlib.contextmanager
    def _guarded(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            self._warn(f"W&B {consequence}: {first_line(error)}")


def own_settings() -> Any:
    # Error reports would use the network even in offline mode.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    with importing():
        import wandb

    # These settings would also hold for a caller's own runs.
    return wandb.setup(None if is_guest() else wandb.Settings(silent=True)).settings


def under_agent() -> bool:
    """Whether the agent of a W&B Sweep started this command."""
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def choose_mode(asked: str, own: Any) -> str:
    if asked != "auto":
        return asked
    if own.mode in ("offline", "dryrun", "disabled"):
        return "disabled" if own.mode == "disabled" else "offline"
    return own.mode if _has_credentials(own) else "offline"


def require_usable(options: Mapping[str, Any], several: bool) -> None:
    if options["mode"] == "disabled":
        return
    if under_agent() and several:
        raise SetupError(
            "A W&B agent expects one run of each command. Let its sweep vary the keys."
        )
    if options["mode"] == "online":
        try:
            own = own_settings()
        except Exception as error:
            raise SetupError(f"W&B cannot read its settings: {first_line(error)}") from error
        if not _has_credentials(own):
            raise SetupError(
                f"wandb.mode=online needs a key for {own.base_url}. Run `wandb login`, set "
                "WANDB_API_KEY, or use wandb.mode=offline."
            )


def _has_credentials(own: Any) -> bool:
    """`wandb.login` could tell too, but it rewrites the user's settings file."""
    if own.api_key or own.identity_token_file:
        return True
    host = urlparse(own.base_url).netloc
    places = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    for place in places:
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if host in netrc.netrc(str(Path(place).expanduser())).hosts:
                return True
    return False
