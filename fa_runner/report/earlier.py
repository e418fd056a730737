"""Setting runs of the first release beside later ones, which record more about themselves."""

from collections.abc import Sequence
from typing import Any

from fa_runner.report.groups import grouped
from fa_runner.report.runs import Run


def completed(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Each such run takes what it lacks from later runs of the same rule, data or target.

    Otherwise a seed that is added to an old sweep would get a row of its own.
    """
    later = [run.result for run in runs if "code" in run.result]
    fingerprints = {r["data"].get("former_fingerprint"): r["data"]["fingerprint"] for r in later}
    unused = {
        (owner, _subject(owner, result)): [
            key
            for key in result.get("no_effect", [])
            if key.startswith("mode.") == (owner == "mode")
        ]
        for result in later
        for owner in ("mode", "dataset")
    }
    digests = [((g, _target(g, r)), digest) for r in later for g, digest in r["code"].items()]
    versions = [set(same) for same in grouped(digests, lambda pair: pair[0])]
    only_version = dict(same.pop() for same in versions if len(same) == 1)

    whole, notes = [], []
    for run in runs:
        if "code" in run.result or not later:
            whole.append(run)
            continue
        result, data = dict(run.result), run.result["data"]
        result["data"] = data | {
            "fingerprint": fingerprints.get(data["fingerprint"], data["fingerprint"])
        }
        result["no_effect"] = [
            key
            for owner in ("mode", "dataset")
            for key in unused.get((owner, _subject(owner, result)), [])
        ]
        result["code"] = {
            group: digest
            for (group, target), digest in only_version.items()
            if _target(group, result) == target
        }
        notes += [
            f"Some runs of {group}={result['config'][group]['name']} have no record of their code. "
            "They count as runs of the later code: delete them if it was edited in between."
            for group in result["code"]
        ]
        whole.append(Run(run.folder, result))
    return whole, notes


def _target(group: str, result: dict[str, Any]) -> tuple[Any, Any]:
    options = result["config"].get(group, {})
    return options.get("name"), options.get("_target_")


def _subject(owner: str, result: dict[str, Any]) -> str:
    """All that decides which of the owner's options have no effect."""
    if owner == "dataset":
        return result["data"]["fingerprint"]
    mode = result["config"]["mode"]
    return repr([_target("mode", result), mode.get("layers"), mode.get("inner")])
