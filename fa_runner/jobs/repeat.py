"""Holding a repeated run against its original."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fa_runner.errors import SetupError
from fa_runner.store.format import RESULT, settings_of
from fa_runner.store.runs import Run, earlier_result

Result = Mapping[str, Any]
_OF_THE_MACHINE = {
    "device": "device",
    "hardware": "hardware",
    "threads": "threads",
    "ranks": "ranks",
    "stacked": "runs in its stack",
}


def require_new_place(original: Run, folder: Path) -> None:
    """The repeat's folder may hold only this same repeat, which is then continued."""
    if not folder.exists():
        return
    is_original = folder.samefile(original.folder)
    earlier = earlier_result(folder)
    if is_original or (earlier and earlier.get("repeat_of") != original.folder.name):
        raise SetupError(
            f"{folder / RESULT} has this run already, and --repeat writes over none. Give another "
            "output_dir."
        )


def comparison_with(original: Run, repeat: Run) -> list[str]:
    """Lines that say how the results compare, and what else was not the same."""
    lines = [f"Repeat of {original.folder}", *_about_results(original, repeat)]
    differences = list(_differences(original.result, repeat.result))
    if not differences:
        return [*lines, "Its recorded versions, data, code and revisions are the same."]
    return [*lines, "These differ (stored → now):", *(f"  {line}" for line in differences)]


def _about_results(original: Run, repeat: Run) -> list[str]:
    then = original.result
    now = repeat.result
    if original.status != "finished" or repeat.status != "finished":
        return [f"No scores to compare. Stored run: {original.status}. Repeat: {repeat.status}."]
    metrics = (metric.name for metric in repeat.scoring.metrics)
    keys = [*(f"{split}_{name}" for name in metrics for split in ("test", "val")), "best_epoch"]
    known = [key for key in keys if then.get(key) is not None]
    if all(then[key] == now.get(key) for key in known):
        return [f"The result is the same as the stored one: {known[0]} {then[known[0]]:.6g}."]
    changes = (f"  {key} {_change(then[key], now.get(key))}" for key in known)
    return ["The result differs from the stored one (stored → now):", *changes]


def _change(then: float, now: float | None) -> str:
    if now is None:
        return f"{then:.6g} → undefined"
    return f"{then:.6g} → {now:.6g} ({'the same' if then == now else f'{now - then:+.2g}'})"


def _differences(then: Result, now: Result) -> Iterator[str]:
    old = _circumstances(then)
    new = _circumstances(now)
    for name in new:
        if name in old and old[name] != new[name]:
            yield f"{name}: {old[name]} → {new[name]}"


def _circumstances(result: Result) -> dict[str, Any]:
    """By the name that is shown. Earlier releases recorded fewer."""
    data = result["data"]
    settings = settings_of(result["config"])
    found = {
        **{f"version of {name}": it for name, it in result.get("versions", {}).items()},
        "data": data["fingerprint"],
        "split of the data": data["split"],
        "pretrained weights": result.get("weights"),
        "weights of init_from": settings.pop("init_digest", None),
        **{f"code of {part}": digest for part, digest in result["code"].items()},
        **{
            f"content of {path}": digest
            for record in result.get("files", {}).values()
            for path, digest in record["digests"].items()
        },
        **{f"revision of {part}": number for part, number in result["revisions"].items()},
        **settings,
        **{name: result.get(key) for key, name in _OF_THE_MACHINE.items()},
    }
    return {name: value for name, value in found.items() if value is not None}
