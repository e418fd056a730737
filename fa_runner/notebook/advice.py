"""Errors advise as on the command line. This rewrites them for a caller in Python."""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager

import yaml

from fa_runner.config import given_code
from fa_runner.errors import SetupError
from fa_runner.files import MEMORY_FOLDER
from fa_runner.store.format import GROUPS

_SECTIONS = "|".join([*GROUPS, "loss", "metric", "wandb", "alignment", "limits", "search"])
_VALUE = r"\w+\([^ ]*\)|\[[^\]]*\]|\{[^}]*\}|'[^']*'|[^\s,;:)]*[^\s,;:).]"
_DOTTED = re.compile(rf"(?<![\w.'\"/])(\+?(?:{_SECTIONS})\.[\w.]+)=({_VALUE})")
_SHELL_QUOTED = re.compile(rf"'((?:{_SECTIONS})\.[\w.]+=[^']*)'")
_KEYWORD = re.compile(rf"(?<![\w.'\"/])({_SECTIONS}|lr|device|precision|compile)=([A-Za-z_]\w*)")
# As `errors.pasteable` writes it.
_IN_BOTH_FORMS = re.compile(r"(\w+)=((?:(?!\w=).)*?) \(fa-run: '?\+?(\w+)\.\1=[^)]*\)")
_UNNAMED_DATA = re.compile(rf"{MEMORY_FOLDER.pattern}(?=(val |test )?frame\b|arrays\b)")
_PHRASES = {
    "\nHYDRA_FULL_ERROR=1 shows the traceback.": "",
    "Repeat the command": "Repeat the call",
    "in this folder, in the --config-dir or on PYTHONPATH": "on sys.path",
    "needs -m and an interval": "needs an interval",
    "on the command line": "in settings",
    f"{given_code.MODULE}.": "",
}


@contextmanager
def in_pythons_terms() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(reworded(str(error))) from _first_cause(error)


def reworded(message: str) -> str:
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    message = MEMORY_FOLDER.sub("", _UNNAMED_DATA.sub("the ", message))
    message = _IN_BOTH_FORMS.sub(lambda it: _setting(f"{it[3]}.{it[1]}", it[2]), message)
    message = _SHELL_QUOTED.sub(r"\1", message)
    message = _DOTTED.sub(lambda it: _setting(it[1], _python_value(it[2])), message)
    return _KEYWORD.sub(lambda it: f"{it[1]}={_python_value(it[2])}", message)


def _setting(key: str, value: str) -> str:
    return f"settings={{{key!r}: {value}}}"


def _python_value(typed: str) -> str:
    if typed in ("…", "N"):
        return "…"
    try:
        ast.literal_eval(typed)
    except (ValueError, SyntaxError):
        pass
    else:
        return typed
    try:
        return repr(yaml.safe_load(typed.strip("'").replace(":", ": ")))
    except yaml.YAMLError:
        return repr(typed)


def _first_cause(error: BaseException | None) -> BaseException | None:
    """The error in a user's own code, whose traceback shows the line."""
    while isinstance(error, SetupError):
        error = error.__cause__
    return error
