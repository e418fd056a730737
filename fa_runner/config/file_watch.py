"""Seeing which files a user's code reads.

Python reports each file that it opens to an audit hook. A loader in C, such as that of safetensors
or h5py, reports nothing. So while code is imported or built, the paths that it handles count too.
"""

import functools
import hashlib
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import fa_runner.files

Digests = dict[str, str | None]  # by path, and None for a file that is not there

_LIBRARIES = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
_OURS = str(Path(fa_runner.files.__file__).parent)
_SYSTEM = ["/proc", "/sys", "/dev", "/etc", "/usr/share"]
_NOT_THE_USERS = tuple(f"{Path(folder)}{os.sep}" for folder in (*_LIBRARIES, _OURS, *_SYSTEM))
_CACHES = {".cache", "__pycache__"}
_LISTINGS = ("os.listdir", "os.scandir")
_WRITING = os.O_WRONLY | os.O_RDWR
# What a data set reads is in the data's fingerprint.
_DATA_READERS = ("fa_runner.data.", "fa_runner.training.setup.data")
_LONGEST_PATH = 4096


@dataclass(eq=False)
class Watch:
    """`is_watched` says whether a frame runs the code in question."""

    is_watched: Callable[[FrameType], bool]
    digests: Digests = field(default_factory=dict)
    written: set[Path] = field(default_factory=set)
    current: set[str] = field(default_factory=set)  # the paths that this job has looked at

    def add(self, path: str) -> None:
        if path in self.current:
            return
        self.current.add(path)
        if _may_be_input(path) and Path(path).absolute() not in self.written:
            self.digests[path] = digest_at(path)

    def add_written(self, path: str) -> None:
        """What the code writes itself, such as a log, is no input. Nor is that folder's list."""
        place = Path(path).absolute()
        if place not in self.written:
            self.written |= {place, place.parent}
            for known in list(self.digests):
                if Path(known).absolute() in self.written:
                    del self.digests[known]


_watches: list[Watch] = []
_at_work = threading.local()
_read_on_import: dict[str, Digests] = {}  # by the module whose import was asked for


def lies_in_library(path: str | Path) -> bool:
    return any(Path(path).is_relative_to(library) for library in _LIBRARIES)


def digest_at(path: str) -> str | None:
    """Of a file's content, or of the names in a folder."""
    place = Path(path).absolute()
    with suppress(OSError):
        if place.is_dir():
            names = sorted(entry.name for entry in place.iterdir())
            shown = [name for name in names if not name.startswith((".", "__pycache__"))]
            return hashlib.sha256(ascii(shown).encode()).hexdigest()[:16]
        if place.is_file():
            return fa_runner.files.digest_of_file(place)[:16]
    return None


def named_files(values: Iterable[Any]) -> list[str]:
    """Those of the values that are the path of a file."""
    paths = [str(value) for value in values if issubclass(type(value), str | Path)]
    return [it for it in paths if len(it) < _LONGEST_PATH and os.path.isfile(it)]  # noqa: PTH113


@contextmanager
def watching(watches: Iterable[Watch]) -> Iterator[None]:
    added = list(watches)
    if added:
        _add_audit_hook()
    _watches.extend(added)
    try:
        yield
    finally:
        for watch in added:
            _watches.remove(watch)


@contextmanager
def following_paths() -> Iterator[None]:
    """It slows each call of a function, so it is not for training. A profiler keeps its place."""
    is_free = bool(_watches) and sys.getprofile() is None
    if is_free:
        sys.setprofile(_on_call)
    try:
        yield
    finally:
        if is_free:
            sys.setprofile(None)


@contextmanager
def watching_import(target: str) -> Iterator[None]:
    module = target.rpartition(".")[0]
    if module in sys.modules or module.startswith(("fa_runner.", "torch.")):
        yield
        return
    watch = Watch(lambda frame: _is_users_file(frame.f_code.co_filename))
    known = set(sys.modules)
    with watching([watch]), following_paths():
        yield
    for name in sys.modules.keys() - known:
        _read_on_import[name] = watch.digests


def read_on_import(modules: Iterable[str]) -> Digests:
    """The modules go on using what they read then, even if a file has changed since."""
    digests: Digests = {}
    for module in modules:
        digests |= _read_on_import.get(module, {})
    return digests


@functools.cache
def _is_users_file(path: str) -> bool:
    return not path.startswith("<") and _is_users_place(Path(path))


def _is_users_place(place: Path) -> bool:
    return not (_CACHES.intersection(place.parts) or f"{place}{os.sep}".startswith(_NOT_THE_USERS))


def _may_be_input(path: str) -> bool:
    """Python files count through the digest of the code, in which comments do not."""
    place = Path(path).absolute()
    return place.suffix not in (".py", ".pyc") and _is_users_place(place)


@functools.cache
def _add_audit_hook() -> None:
    """Once, since it cannot be removed."""
    sys.addaudithook(_on_audit)


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches or (event != "open" and event not in _LISTINGS):
        return
    path = "." if arguments[0] is None else arguments[0]
    if isinstance(path, str | bytes | os.PathLike):
        is_written = event == "open" and bool(arguments[2] & _WRITING)
        _record(os.fsdecode(path), sys._getframe().f_back, is_written)


def _on_call(frame: FrameType, event: str, returned: Any) -> None:
    """Takes the paths that watched code passes to a function, gets back, or holds as it returns."""
    if event not in ("call", "return"):
        return
    if _is_watched(frame.f_back):
        _record_paths(frame.f_locals.values() if event == "call" else [returned], frame.f_back)
    if event == "return" and _is_watched(frame):
        _record_paths([*frame.f_locals.values(), *frame.f_code.co_consts], frame)


def _is_watched(frame: FrameType | None) -> bool:
    return frame is not None and any(watch.is_watched(frame) for watch in _watches)


def _record_paths(values: Iterable[Any], frame: FrameType | None) -> None:
    for path in named_files(values):
        _record(path, frame, is_written=False)


def _record(path: str, frame: FrameType | None, is_written: bool) -> None:
    if getattr(_at_work, "is_recording", False):  # taking a digest opens the file too
        return
    _at_work.is_recording = True
    try:
        for watch in list(_watches):
            if _is_asked_by(watch, frame):
                add = watch.add_written if is_written else watch.add
                add(path)
    finally:
        _at_work.is_recording = False


def _is_asked_by(watch: Watch, frame: FrameType | None) -> bool:
    """Not if it is only a library's import, or the reading of a data set."""
    is_asked = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("fa_runner.jobs.", "fa_runner.config.")):
            break
        if module.startswith(_DATA_READERS):
            return False
        if not is_asked and frame.f_code.co_filename.startswith("<frozen importlib"):
            return False
        is_asked = is_asked or watch.is_watched(frame)
        frame = frame.f_back
    return is_asked
