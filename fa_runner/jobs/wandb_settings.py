"""What the user has told W&B itself: its settings files, WANDB_* and its login."""

import contextlib
import netrc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from fa_runner.errors import SetupError, first_line


def own_settings() -> Any:
    # Error reports would use the network even in offline mode.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb.setup(wandb.Settings(silent=True)).settings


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
