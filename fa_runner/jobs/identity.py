"""What makes a job the same as one that ran before, and the folder that it therefore has."""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fa_runner import results
from fa_runner.config.origin import result_of
from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data
from fa_runner.errors import SetupError
from fa_runner.jobs.no_effect import keys_without_effect
from fa_runner.jobs.run_folder import earlier_result
from fa_runner.jobs.user_code import code_digests
from fa_runner.ranks import world_size
from fa_runner.report.runs import Run
from fa_runner.training.starting_point import StartingPoint

Result = dict[str, Any]


@dataclass(frozen=True)
class Identity:
    """`facts` are the entries of result.json that say what runs."""

    facts: Result

    @classmethod
    def of(cls, settings: Settings, data: Data) -> "Identity":
        about_data = {"fingerprint": data.fingerprint, "source": data.origin}
        if data.former_fingerprint:
            about_data["former_fingerprint"] = data.former_fingerprint
        code, start = code_digests(settings.plain), StartingPoint.of(settings)
        return cls(
            {
                "seed": settings.seed,
                "data": about_data,
                "code": code,
                "no_effect": keys_without_effect(settings.plain, data),
                "config": settings.plain,
                **({"origin": _origin(start, settings, code)} if start else {}),
            }
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Equal for the jobs that the table will average."""
        return Run(Path(), self.facts).settings

    @property
    def outcome(self) -> Hashable:
        """Equal for jobs that compute and measure the same."""
        seeds = Run(Path(), self.facts).seeds
        return frozenset(self.settings.items()), seeds, self.facts["config"]["alignment"]["every"]

    @cached_property
    def name(self) -> str:
        return results.run_name(self.facts["config"], self.facts["data"]["fingerprint"])

    @cached_property
    def name_with_code(self) -> str:
        stem, _, digest = self.name.rpartition("-")
        whole = repr([digest, _targets(self.facts), sorted(self.facts["code"].items())])
        return f"{stem}-{hashlib.sha256(whole.encode()).hexdigest()[:10]}"

    def folder(self, planned: Mapping[str, Result] = {}) -> Path:
        """The first code to run has the plain name, and any other a name that covers its code.

        `planned` holds the facts of jobs that have yet to make their folders, by name.
        """
        runs, data = Path(self.facts["config"]["output_dir"], "runs"), self.facts["data"]
        if "former_fingerprint" in data:
            former = runs / results.run_name(self.facts["config"], data["former_fingerprint"])
            earlier = earlier_result(former)
            if earlier and self._has_data_of(earlier) and self.has_code_of(earlier):
                return former
        earlier = earlier_result(runs / self.name) or planned.get(self.name)
        if (runs / self.name_with_code).exists() or (earlier and not self.has_code_of(earlier)):
            return runs / self.name_with_code
        return runs / self.name

    def has_code_of(self, earlier: Result) -> bool:
        """The first release recorded no digests, so its runs pass for this code."""
        code = self.facts["code"]
        return _targets(earlier) == _targets(self.facts) and earlier.get("code", code) == code

    def require_continues(self, earlier: Result | None, folder: Path) -> None:
        if earlier and not self._has_data_of(earlier):
            raise SetupError(
                f"{folder} was trained on other data ({earlier['data']['source']}) than there is "
                f"now ({self.facts['data']['source']}). Restore that data, or use a new output_dir."
            )
        unfinished = earlier and earlier["status"] in ("interrupted", "failed")
        ranks = earlier.get("ranks", 1) if earlier else 1
        if unfinished and ranks != world_size() and (folder / results.CHECKPOINT).exists():
            how = f"torchrun --nproc-per-node={ranks}" if ranks > 1 else "fa-run, without torchrun"
            raise SetupError(
                f"{folder} was started on {ranks} rank{'s' * (ranks > 1)}, and would go on with "
                f"{world_size()}.\nGo on with {how}, or delete the folder to start it again."
            )

    def doubts_about(self, earlier: Result) -> list[str]:
        """What may differ, unseen or unchecked, in a run that is taken for this one."""
        unrecorded = ["code"] * bool(self.facts["code"] and "code" not in earlier)
        unrecorded += ["pixels"] * (
            earlier["data"]["fingerprint"] != self.facts["data"]["fingerprint"]
        )
        doubts = [
            f"It has no record of its {what}. If you changed that since, delete its folder."
            for what in unrecorded
        ]
        if earlier["status"] == "finished" and earlier.get("ranks", 1) != world_size():
            doubts.append(f"It ran on {earlier['ranks']} ranks, not on {world_size()}.")
        return doubts

    def _has_data_of(self, earlier: Result) -> bool:
        data = self.facts["data"]
        return earlier["data"]["fingerprint"] in (
            data["fingerprint"],
            data.get("former_fingerprint"),
        )


def _origin(start: StartingPoint, settings: Settings, code: Mapping[str, str]) -> Result:
    """An edit may be harmless, such as a new function in the same file, so it is not refused."""
    then = result_of(Path(str(settings.init_from))).get("code", {}).get("model")
    targets = {
        config["model"]["_target_"] for config in (start.checkpoint["config"], settings.plain)
    }
    if then == code.get("model") and len(targets) == 1:
        return start.origin
    doubt = (
        "The run that it starts from had other or unrecorded code for its model, so the same "
        "weights may now compute something else."
    )
    return start.origin | {"warnings": [doubt]}


def _targets(result: Result) -> list[tuple[str, str]]:
    """A run's plain name leaves out those that are our own."""
    specs = result["config"].items()
    return sorted((k, v["_target_"]) for k, v in specs if isinstance(v, dict) and v.get("_target_"))
