"""Digests of the code that a config's `_target_`s name, so that an edit to it is noticed.

The imports are read from the source, since a digest names a run's folder before any function has
run. `modulefinder` would miss computed names, and fails on a package with no `__init__.py`.
"""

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
from typing import Any, NamedTuple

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
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


class _Source(NamedTuple):
    digest: str  # in which comments, docstrings and layout do not count
    imports: list[str]


class _Reach(NamedTuple):
    digests: dict[str, str]  # of the user's modules
    names: set[str]  # of all that they import, libraries included


# What was read of each module that this process has imported, and so goes on running.
_imported: dict[str, tuple[Any, _Source]] = {}


def code_digests(config: Mapping[str, Any]) -> dict[str, str]:
    """By top-level key, for those that name a user's code."""
    digests = {}
    for key, value in config.items():
        if targets := _own_targets(value):
            for target in targets:
                instantiate.locate(key, {"_target_": target})
            found = _reached(targets, value).digests
            found |= {it: given_code(it).digest for it in targets if is_given(it)}
            digests[key] = digest_of_all(found)
    return digests


def digest_of_all(digests: Mapping[str, str | None]) -> str:
    return _digest(repr(sorted(digests.items())).encode())


def own_modules(spec: Any) -> set[str]:
    """The names of the modules whose code counts for this part of a config."""
    targets = [target for target in _own_targets(spec) if not is_given(target)]
    named = {name for target in targets for name in _with_parents(target)}
    return named | _reached(targets, spec).digests.keys()


def imported_modules(config: Mapping[str, Any]) -> dict[str, Path]:
    """Where each top-level module lies that a user's targets name, or that their code imports."""
    names: set[str] = set()
    for value in config.values():
        names |= _reached(_own_targets(value), value).names
    places: dict[str, Path] = {}
    for target in filter(is_given, instantiate.targets_in(config)):
        places |= given_code(target).libraries
    for name in names - VERSIONED:
        spec = _find(name) if "." not in name else None
        if spec is None:
            continue
        if place := spec.origin or next(iter(spec.submodule_search_locations or ()), None):
            places[name] = Path(place)
    return places


def _own_targets(value: Any) -> list[str]:
    named = instantiate.targets_in(value)
    return sorted(target for target in named if target.partition(".")[0] not in VERSIONED)


def _reached(targets: list[str], options: Any) -> _Reach:
    """The targets' modules, and every module outside the installed packages that they may import.

    A name that is computed could be any module's in the user's folders, or one of the `options`.
    """
    texts = [it for it in flatten({"": options}).values() if isinstance(it, str)]
    named = {name for target in targets if not is_given(target) for name in _with_parents(target)}
    pending = sorted(named)
    digests: dict[str, str] = {}
    seen: set[str] = set()
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        spec = None if name.partition(".")[0] in VERSIONED else _find(name)
        if spec is None or not spec.origin or not spec.origin.endswith(".py"):
            continue
        if lies_in_library(spec.origin):
            if name in named and "." not in name:
                digests[name] = _installed(Path(spec.origin))
            continue
        source = _read(spec, Path(spec.origin))
        digests[name] = source.digest
        imports = list(source.imports)
        for imported in source.imports:
            if imported.endswith(_UNKNOWN):
                digests |= _loadable(imported.removesuffix(_UNKNOWN), spec, texts)
                imports += [text for text in texts if text.replace(".", "_").isidentifier()]
        for imported in imports:
            pending += _with_parents(imported.rstrip(".*"))
    return _Reach(digests, seen)


def _loadable(package: str, loader: ModuleSpec, options: list[str]) -> dict[str, str]:
    """The digest of each Python file of the package or, without one, around the loading module."""
    if package:
        found = _find(package.rstrip("."))
        if not (found and found.submodule_search_locations):
            return {}
        roots = [Path(place) for place in found.submodule_search_locations]
    else:
        assert loader.origin is not None
        top = Path(loader.origin).parents[_depth(loader.parent or "")]
        roots = [top, Path.cwd()]
    files: dict[str, Path] = {}
    for root in reversed(roots):  # of two files with one name, the first root's counts
        files |= {str(path.relative_to(root)): path for path in _python_files(root)}
    for option in options:
        if option.endswith(".py") and Path(option).exists():
            files[Path(option).name] = Path(option)
    return {
        f"{package}/{name}": _parsed(path.read_bytes(), "").digest for name, path in files.items()
    }


def _python_files(root: Path) -> Iterator[Path]:
    """Folders with none, and those that no import could name, are not entered."""
    for place, folders, names in os.walk(root):
        own = [Path(place, name) for name in names if name.endswith(".py")]
        if lies_in_library(place) or not (own or Path(place) == root):
            folders.clear()
        else:
            folders[:] = filter(str.isidentifier, folders)
            yield from own


def _depth(package: str) -> int:
    return len(package.split(".")) if package else 0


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


def _read(spec: ModuleSpec, path: Path) -> _Source:
    module = sys.modules.get(spec.name)
    if module and spec.name in _imported:
        module_then, source = _imported[spec.name]
        if module_then is module:
            return source
    source = _parsed(path.read_bytes(), spec.parent or "")
    _imported[spec.name] = module, source
    return source


@lru_cache(maxsize=4096)
def _parsed(content: bytes, package: str) -> _Source:
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):
        return _Source(_digest(content), [])
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= _depth(package):
            imports += _imported_by(node, package)
        elif isinstance(node, ast.Call):
            imports += _loaded_by(node)
        elif isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
            del node.body[0]
    with contextlib.suppress(RecursionError):  # as in a generated sum of hundreds of terms
        content = ast.unparse(tree).encode()
    return _Source(_digest(content), imports)


def _imported_by(statement: ast.ImportFrom, package: str) -> list[str]:
    origin = resolve_name("." * statement.level + (statement.module or ""), package)
    imports = [f"{origin}.{alias.name}".removesuffix(".*") for alias in statement.names]
    renamed = {alias.name for alias in statement.names if alias.asname}
    if renamed & (_BY_NAME | _BY_ANY_MEANS):  # its calls will not be recognised
        imports.append(_UNKNOWN)
    return imports


def _loaded_by(call: ast.Call) -> list[str]:
    """`import_module("a.b")` gives "a.b", and `import_module(f"a.{name}")` gives "a.*"."""
    function = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    if function in _BY_ANY_MEANS:
        return [_UNKNOWN]
    if function not in _BY_NAME:
        return []
    match call.args:
        case [ast.Constant(value=str(name)), *_] if not name.startswith("."):
            return [name]
        case [ast.JoinedStr(values=[ast.Constant(value=str(start)), *_]), *_]:
            return [_any_module_from(start)]
        case [ast.BinOp(left=ast.Constant(value=str(start)), op=ast.Add()), *_]:
            return [_any_module_from(start)]
    return [_UNKNOWN]


def _any_module_from(start: str) -> str:
    """`start` is the known beginning of a computed name."""
    if start.startswith("."):
        return _UNKNOWN
    return start[: start.rfind(".") + 1] + _UNKNOWN


@cache
def _installed(origin: Path) -> str:
    """All of a package, unparsed, since a library's imports reach hundreds of files."""
    files = sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
