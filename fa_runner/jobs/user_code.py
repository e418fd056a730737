"""Digests of the code that a config's `_target_`s name, so that an edit to it is noticed."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from fa_runner.config import instantiate

# A result records the versions of these, and an upgrade does not make its runs new ones.
_VERSIONED = {"fa_runner", "torch", "torchvision", *sys.stdlib_module_names}
_LIBRARIES = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
# What was read of each module that this process has imported, and so goes on running.
_imported: dict[str, tuple[Any, str, list[str]]] = {}


def code_digests(config: Mapping[str, Any]) -> dict[str, str]:
    """By top-level key, for those that name a user's code."""
    digests = {}
    for key, value in config.items():
        named = instantiate.targets_in(value)
        if targets := sorted(t for t in named if t.partition(".")[0] not in _VERSIONED):
            for target in targets:
                instantiate.locate(key, {"_target_": target})
            digests[key] = _digest(repr(sorted(_reached(targets).items())).encode())
    return digests


def _reached(targets: list[str]) -> dict[str, str]:
    """The targets' modules, and every module outside the installed packages that they import."""
    digests, seen = {}, set()
    pending = [name for target in targets for name in _with_parents(target)]
    named = set(pending)
    while pending:
        name = pending.pop()
        spec = None if name in seen or name.partition(".")[0] in _VERSIONED else _find(name)
        seen.add(name)
        if spec is None or not spec.origin or not spec.origin.endswith(".py"):
            continue
        if not any(Path(spec.origin).is_relative_to(library) for library in _LIBRARIES):
            digests[name], imports = _read(spec, Path(spec.origin))
            pending += [parent for module in imports for parent in _with_parents(module)]
        elif name in named and "." not in name:
            digests[name] = _installed(Path(spec.origin))
    return digests


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _find(name: str) -> ModuleSpec | None:
    """Imports nothing: an import within a function may be one that is never run."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return find_spec(name)
    above = _find(parent)
    places = above and above.submodule_search_locations
    return PathFinder.find_spec(name, list(places)) if places else None


def _read(spec: ModuleSpec, path: Path) -> tuple[str, list[str]]:
    """Comments, docstrings and layout do not count."""
    module = sys.modules.get(spec.name)
    if module and spec.name in _imported and _imported[spec.name][0] is module:
        return _imported[spec.name][1:]
    try:
        tree = ast.parse(source := path.read_bytes())
    except SyntaxError:
        return _digest(source), []
    imports, depth = [], len(spec.parent.split(".")) if spec.parent else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            relative = "." * node.level + (node.module or "")
            origin = resolve_name(relative, spec.parent)
            imports += [f"{origin}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    _imported[spec.name] = module, _digest(ast.unparse(tree).encode()), imports
    return _imported[spec.name][1:]


@cache
def _installed(origin: Path) -> str:
    """All of a package, unparsed, since a library's imports reach hundreds of files."""
    files = sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
