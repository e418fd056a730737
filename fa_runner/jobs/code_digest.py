"""Digests of the code that a config's `_target_`s name, so that an edit to it is noticed."""

import ast
import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from fa_runner.config import instantiate
from fa_runner.config.file_watch import lies_in_library
from fa_runner.config.given_code import given_code, is_given
from fa_runner.store.format import flatten

# A result records the versions of these, and an upgrade does not make its runs new ones.
VERSIONED = {"fa_runner", "torch", "torchvision", *sys.stdlib_module_names}
# Functions that import a module by its name, and those that may load any file.
_BY_NAME = {"import_module", "__import__", "get_class", "get_method", "get_object", "run_module"}
_BY_ANY_MEANS = {"spec_from_file_location", "SourceFileLoader", "run_path", "exec", "locate"}
_UNKNOWN = "*"  # ends the name of a package from which any module may be loaded
# What was read of each module that this process has imported, and so goes on running.
_imported: dict[str, tuple[Any, str, list[str]]] = {}


def code_digests(config: Mapping[str, Any]) -> dict[str, str]:
    """By top-level key, for those that name a user's code."""
    digests = {}
    for key, value in config.items():
        if targets := _own_targets(value):
            for target in targets:
                instantiate.locate(key, {"_target_": target})
            found = _reached(targets, value)[0]
            found |= {it: given_code(it).digest for it in targets if is_given(it)}
            digests[key] = digest_of_all(found)
    return digests


def digest_of_all(digests: Mapping[str, str | None]) -> str:
    return _digest(repr(sorted(digests.items())).encode())


def own_modules(spec: Any) -> set[str]:
    """The names of the modules whose code counts for this part of a config."""
    targets = [target for target in _own_targets(spec) if not is_given(target)]
    named = {name for target in targets for name in _with_parents(target)}
    return named | _reached(targets, spec)[0].keys()


def imported_modules(config: Mapping[str, Any]) -> dict[str, Path]:
    """Where each top-level module lies that a user's targets name, or that their code imports."""
    names = {name for value in config.values() for name in _reached(_own_targets(value), value)[1]}
    places: dict[str, Path] = {}
    for target in filter(is_given, instantiate.targets_in(config)):
        places |= given_code(target).libraries
    for name in names - VERSIONED:
        spec = _find(name) if "." not in name else None
        if spec and (place := spec.origin or next(iter(spec.submodule_search_locations or ()), "")):
            places[name] = Path(place)
    return places


def _own_targets(value: Any) -> list[str]:
    named = instantiate.targets_in(value)
    return sorted(target for target in named if target.partition(".")[0] not in VERSIONED)


def _reached(targets: list[str], options: Any) -> tuple[dict[str, str], set[str]]:
    """Digests of the targets' modules, and of every module outside the installed packages that
    they may import; and the names of all that they import.

    A name that is computed could be any module's in the user's folders, or one of the `options`.
    """
    digests, seen = {}, set()
    pending = [name for target in targets if not is_given(target) for name in _with_parents(target)]
    named = set(pending)
    while pending:
        name = pending.pop()
        spec = None if name in seen or name.partition(".")[0] in VERSIONED else _find(name)
        seen.add(name)
        if spec is None or not spec.origin or not spec.origin.endswith(".py"):
            continue
        if not lies_in_library(spec.origin):
            digests[name], imports = _read(spec, Path(spec.origin))
            for package in (it[:-1] for it in imports if it.endswith(_UNKNOWN)):
                texts = [it for it in flatten({"": options}).values() if isinstance(it, str)]
                digests |= _loadable(package, spec, texts)
                imports = [*imports, *(it for it in texts if it.replace(".", "_").isidentifier())]
            pending += [parent for it in imports for parent in _with_parents(it.rstrip(".*"))]
        elif name in named and "." not in name:
            digests[name] = _installed(Path(spec.origin))
    return digests, seen


def _loadable(package: str, loader: ModuleSpec, options: list[str]) -> dict[str, str]:
    """The digest of each Python file of the package or, without one, around the loading module."""
    found = _find(package.rstrip(".")) if package else None
    if package and not (found and found.submodule_search_locations):
        return {}
    assert loader.origin is not None
    top = Path(loader.origin).parents[len(loader.parent.split(".")) if loader.parent else 0]
    roots = [*map(Path, found.submodule_search_locations or ())] if found else [top, Path.cwd()]
    files = {f"{p.relative_to(root)}": p for root in roots[::-1] for p in _python_files(root)}
    files |= {Path(it).name: Path(it) for it in options if it.endswith(".py") and Path(it).exists()}
    return {f"{package}/{name}": _parsed(path, "")[0] for name, path in files.items()}


def _python_files(root: Path) -> Iterator[Path]:
    """Folders with none, and those that no import could name, are not entered."""
    for place, folders, names in os.walk(root):
        own = [Path(place, name) for name in names if name.endswith(".py")]
        is_library = lies_in_library(place)
        enters = (own or Path(place) == root) and not is_library
        folders[:] = [name for name in folders if enters and name.isidentifier()]
        yield from () if is_library else own


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts)) if name]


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
    module = sys.modules.get(spec.name)
    if not (module and spec.name in _imported and _imported[spec.name][0] is module):
        _imported[spec.name] = module, *_parsed(path, spec.parent or "")
    return _imported[spec.name][1:]


def _parsed(path: Path, package: str) -> tuple[str, list[str]]:
    return _parsed_source(path.read_bytes(), package)


@lru_cache(maxsize=4096)
def _parsed_source(source: bytes, package: str) -> tuple[str, list[str]]:
    """A digest in which comments, docstrings and layout do not count; and what it imports."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return _digest(source), []
    imports, depth = [], len(package.split(".")) if package else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            origin = resolve_name("." * node.level + (node.module or ""), package)
            imports += [f"{origin}.{alias.name}".removesuffix(".*") for alias in node.names]
            renamed = {alias.name for alias in node.names if alias.asname}
            imports += [_UNKNOWN] * bool(renamed & (_BY_NAME | _BY_ANY_MEANS))
        elif isinstance(node, ast.Call):
            imports += _loaded_by(node)
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    with contextlib.suppress(RecursionError):  # as in a generated sum of hundreds of terms
        source = ast.unparse(tree).encode()
    return _digest(source), imports


def _loaded_by(call: ast.Call) -> list[str]:
    """`import_module("a.b")` gives "a.b", and `import_module(f"a.{name}")` gives "a.*"."""
    function = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    if function not in _BY_NAME:
        return [_UNKNOWN] * (function in _BY_ANY_MEANS)
    name = call.args[0] if call.args else None
    start = name.values[0] if isinstance(name, ast.JoinedStr) and name.values else name
    start = name.left if isinstance(name, ast.BinOp) and isinstance(name.op, ast.Add) else start
    text = str(start.value) if isinstance(start, ast.Constant) else "."
    if text.startswith("."):
        return [_UNKNOWN]
    return [text if start is name else text[: text.rfind(".") + 1] + _UNKNOWN]


@cache
def _installed(origin: Path) -> str:
    """All of a package, unparsed, since a library's imports reach hundreds of files."""
    files = sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
