"""The files that a user's code reads, which make a new version of that code when they change.

Only a run shows which files these are. So it records them, and later jobs look at those records.
The first version in an `output_dir` has the digest of the code alone.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

from fa_runner.config import file_watch
from fa_runner.config.file_watch import Digests, Watch
from fa_runner.config.given_code import given_code, is_given
from fa_runner.config.instantiate import targets_in
from fa_runner.errors import SetupError
from fa_runner.jobs.code_digest import digest_of_all, own_modules
from fa_runner.store.format import RESULT, flatten
from fa_runner.store.moves import Move

Result = dict[str, Any]
# By group and digest of its code. Code that caches a file reads it for one job alone.
_watches: dict[tuple[str, str], Watch] = {}


def forget_reading() -> None:
    _watches.clear()


def digest_without_files(result: Mapping[str, Any], group: str) -> str | None:
    record = result.get("files", {}).get(group)
    return record["code"] if record else result.get("code", {}).get(group)


@dataclass(frozen=True)
class _StoredReading:
    version: str
    digests: tuple[tuple[str, str | None], ...] | None  # None if the run has no record
    move: Move | None
    ended: float = field(compare=False)

    def changed_files(self, on_import: Digests) -> Digests:
        """With their present digests."""
        changed = {}
        for stored_path, then in self.digests or ():
            for path in self._places_of(stored_path):
                now = on_import[path] if path in on_import else file_watch.digest_at(path)
                if now != then:
                    changed[path] = now
        return changed

    def _places_of(self, path: str) -> list[str]:
        """In a copy of the project, the code may read either the copied file or the first."""
        moved = self.move.counterpart(Path(path)) if self.move else None
        places = [Path(path), moved] if moved else []
        return [str(place) for place in places if place.exists()] or [path]


class FilesRead:
    """Of one job. `code` has the digests of its own code, by group."""

    def __init__(self, config: Mapping[str, Any], code: Mapping[str, str]) -> None:
        self._config = config
        self._code = {group: it for group, it in code.items() if group != "dataset"}
        self._modules = {group: own_modules(config[group]) for group in self._code}
        self._output_dir = Path(config["output_dir"]).absolute()
        self.changed: dict[str, Digests] = {group: {} for group in self._code}
        self.versions = dict(code)
        for group in self._code:
            self._choose_version(group)

    def _choose_version(self, group: str) -> None:
        """The stored version whose files are as they were, or else a new one."""
        code = self._code[group]
        on_import = file_watch.read_on_import(self._modules[group])
        changes: dict[str, Digests] = {code: {}}
        for reading in {it for _, it in _stored_readings(self._output_dir, group, code)}:
            changes.setdefault(reading.version, {}).update(reading.changed_files(on_import))
        unchanged = [version for version in sorted(changes) if not changes[version]]
        if unchanged:
            self.versions[group] = unchanged[0]
            return
        for changed in changes.values():
            self.changed[group] |= changed
        while self.versions[group] in changes:
            self.versions[group] = digest_of_all({"": self.versions[group]} | self.changed[group])

    @contextmanager
    def watched(self) -> Iterator[None]:
        watches = [self._watch(group) for group in self._code]
        for watch in watches:
            watch.current.clear()
        with file_watch.watching(watches):
            yield

    def record(self, earlier: Result | None) -> Result:
        """For result.json. `earlier` is that of the run which this one continues."""
        records = {}
        for group, code in self._code.items():
            before = (earlier or {}).get("files", {}).get(group, {}).get("digests", {})
            digests = before | self.changed[group] | file_watch.read_on_import(self._modules[group])
            digests |= self._watch(group).digests
            inputs = {path: it for path, it in digests.items() if not self._lists_output(path)}
            records[group] = {"code": code, "digests": inputs}
        return records

    def require_older_than_unrecorded_runs(self) -> None:
        """A run that was stored with no record can be judged only by the dates of the files."""
        for group, record in self.record(None).items():
            paths = [Path(path) for path, digest in record["digests"].items() if digest]
            if not paths or self.versions[group] != record["code"]:
                continue
            newest = max(paths, key=lambda path: path.stat().st_mtime)
            for folder, reading in _stored_readings(self._output_dir, group, record["code"]):
                if reading.digests is None and int(newest.stat().st_mtime) > reading.ended:
                    raise SetupError(
                        f"The {group} reads {newest}, which is newer than {folder}, and that run "
                        "has no record of what it read. Use a new output_dir. If the content is "
                        "the same, give the file its earlier date with touch -d."
                    )

    def _lists_output(self, path: str) -> bool:
        """Whether it is a folder whose names change as runs are stored."""
        if os.path.isfile(path):  # noqa: PTH113, since Path is slow for thousands of files
            return False
        place = Path(path).absolute()
        is_inside = place.is_relative_to(self._output_dir / "runs")
        return self._output_dir.is_relative_to(place) or (is_inside and place.is_dir())

    def _watch(self, group: str) -> Watch:
        key = group, self._code[group]
        if key not in _watches:
            _watches[key] = _new_watch(self._config[group], self._modules[group])
        watch = _watches[key]
        for path in file_watch.named_files(flatten(self._config[group]).values()):
            watch.add(path)
        return watch


def _new_watch(spec: Any, modules: set[str]) -> Watch:
    given = [given_code(target) for target in targets_in(spec) if is_given(target)]
    code_ids = {id(code) for it in given for code in it.bytecode}

    def is_watched(frame: FrameType) -> bool:
        return frame.f_globals.get("__name__") in modules or id(frame.f_code) in code_ids

    return Watch(is_watched)


def _stored_readings(output_dir: Path, group: str, code: str) -> list[tuple[Path, _StoredReading]]:
    """Of every run that has this code, since the table puts them side by side."""
    readings = []
    for folder in output_dir.glob("runs/*"):
        with suppress(OSError, ValueError, KeyError, AttributeError):  # no result, or half of one
            stored = _readings_in(folder, (folder / RESULT).stat().st_ctime_ns)
            readings.append((folder, stored[group, code]))
    return readings


@lru_cache(maxsize=2**14)
def _readings_in(folder: Path, changed: int) -> dict[tuple[str, str], _StoredReading]:
    result = json.loads((folder / RESULT).read_bytes())
    move = Move.of(result["config"], folder)
    ended = (folder / RESULT).stat().st_mtime
    if result.get("ended"):
        ended = datetime.fromisoformat(result["ended"]).timestamp()
    readings = {}
    for group, version in result["code"].items():
        record = result.get("files", {}).get(group)
        digests = tuple(record["digests"].items()) if record else None
        code = record["code"] if record else version
        readings[group, code] = _StoredReading(version, digests, move, ended)
    return readings
