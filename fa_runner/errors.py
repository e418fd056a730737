"""Errors that a user can mend, and advice that can be pasted into Python or after fa-run."""

import difflib
import json
import shlex
from collections.abc import Iterable


class SetupError(ValueError):
    """A model, option or data set that cannot be used. The message names the cause and the fix."""


class RefusedLimit(SetupError):
    """A hardware limit that has no meaning under a rule. Its arguments are the names of both."""

    def __str__(self) -> str:
        return "{} has no feedback path that {} could limit.".format(*self.args)


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    by_lower = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    if nearest:
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Choose from: {listing(by_lower.values(), most=24)}."


def require_choice(option: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise SetupError(f"Unknown {option} {value!r}. {suggestion(value, choices)}")


def listing(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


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
