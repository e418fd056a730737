"""Runs of several versions of a user's code."""

from collections.abc import Iterator, Sequence

from fa_runner.report.groups import Group, grouped
from fa_runner.store.runs import Run


def without_mended(runs: Sequence[Run]) -> list[Run]:
    """A crash is no result once edited code has done the same job."""

    def job(run: Run) -> object:
        return run.seeds, frozenset(i for i in run.settings.items() if not i[0].endswith("._code_"))

    done = {job(run): run for run in sorted(runs, key=_ended) if run.status == "finished"}
    return [
        run
        for run in runs
        if run.status != "failed" or _ended(done.get(job(run), run)) <= _ended(run)
    ]


def _ended(run: Run) -> str:
    return run.result.get("ended") or "~"  # after any date


def about_code(groups: list[Group]) -> Iterator[str]:
    owners = {key.partition(".")[0] for g in groups for key in g.settings if key.endswith("_code_")}
    by_age = sorted(groups, key=lambda g: max(map(_ended, g.runs)))
    for owner in sorted(owners):
        identity = (f"{owner}.name", f"{owner}._target_")
        for alike in grouped(by_age, lambda g: tuple(map(g.settings.get, identity))):  # noqa: B023
            versions = [group.shown(f"{owner}._code_") or "none recorded" for group in alike]
            if len(set(versions)) > 1:
                subject = f"{owner}={alike[0].shown(identity[0])}"
                yield (
                    f"The code of {subject.rstrip('=')} changed between runs, "
                    f"so each version has its own rows. The last to run was {versions[-1]}."
                )
