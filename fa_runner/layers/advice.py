"""Ways out, written so that they can be pasted into Python or after fa-run."""

import json
import shlex
from collections.abc import Iterable


def pasteable(option: str, value: object, group: str = "mode") -> str:
    override = shlex.quote(f"{group}.{option}={_in_hydra(value)}")
    return f"{option}={value!r} (fa-run: {override})"


def accept_backprop(names: Iterable[str]) -> str:
    return f"Accept that with {pasteable('backprop', list(names))}"


def _in_hydra(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_key(key)}:{item}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydra, value))}]"
    # A bare 0 would be a number.
    return str(value) if str(value).isidentifier() else json.dumps(value)


def _key(name: str) -> str:
    """Hydra takes no quotes here, so a name that reads as a number becomes a glob for itself."""
    return rf"\[{name[0]}\]{name[1:]}" if name.replace(".", "", 1).isdigit() else name
