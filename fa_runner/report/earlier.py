"""Setting runs of the first release beside later ones, which record more about themselves."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from fa_runner.report.groups import grouped
from fa_runner.report.runs import Run

Result = dict[str, Any]


def completed(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Each such run takes what it lacks from later runs of the same rule, data or target.

    Otherwise a seed that is added to an old sweep would get a row of its own.
    """
    later = [run.result for run in runs if "code" in run.result]
    fingerprints = _undisputed(
        (r["data"].get("former_fingerprint"), r["data"]["fingerprint"]) for r in later
    )
    versions = _undisputed(((g, _target(g, r)), v) for r in later for g, v in r["code"].items())
    unused = {(key, _deciding(key, r)) for r in later for key in r.get("no_effect", [])}

    whole, notes = [], []
    for run in runs:
        if "code" in run.result or not later:
            whole.append(run)
            continue
        result, data = dict(run.result), run.result["data"]
        if data["fingerprint"] in fingerprints:
            result["data"] = data | {"fingerprint": fingerprints[data["fingerprint"]]}
            notes.append(_unrecorded(f"on {data['source']}", "images"))
        result["no_effect"] = [key for key, cause in unused if _deciding(key, result) == cause]
        result["code"] = {
            g: v for (g, target), v in versions.items() if _target(g, result) == target
        }
        notes += [_unrecorded(f"of {g}={_target(g, result)[0]}", "code") for g in result["code"]]
        whole.append(Run(run.folder, result))
    return whole, notes


def _unrecorded(which: str, what: str) -> str:
    return (
        f"Some runs {which} have no record of their {what}, and are averaged with later ones. "
        f"Delete them if the {what} changed in between."
    )


def _undisputed(pairs: Iterable[tuple[Hashable, str]]) -> dict[Any, str]:
    return dict(same[0] for same in grouped(set(pairs), lambda pair: pair[0]) if len(same) == 1)


def _target(group: str, result: Result) -> tuple[Any, Any]:
    options = result["config"].get(group)
    return (options.get("name"), options.get("_target_")) if isinstance(options, dict) else ("", "")


def _deciding(key: str, result: Result) -> str:
    """All that decides whether the key has an effect."""
    config = result["config"]
    if key.startswith("mode."):
        return repr([_target("mode", result), *map(config["mode"].get, ("layers", "inner"))])
    return repr([result["data"]["fingerprint"], config.get("val_fraction") == 0])
