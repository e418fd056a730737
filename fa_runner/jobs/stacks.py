"""Which jobs of a sweep can be trained at once."""

import itertools
import json
from collections.abc import Sequence

import torch

from fa_runner.config.planned import Planned
from fa_runner.config.schema import checked
from fa_runner.jobs.memory import collected_afterwards
from fa_runner.report.groups import grouped
from fa_runner.training.assembly import assemble
from fa_runner.training.datasets import load_data
from fa_runner.training.loop import Loop
from fa_runner.training.run_stack import RunStack
from fa_runner.training.traced.graphs import Untraceable
from fa_runner.training.traced.purity import impure_code

_OBSTACLES: dict[str, str | None] = {}


def stacks_of(jobs: Sequence[Planned]) -> list[list[Planned]]:
    """At most `stack` jobs each, which differ only in seed or rate. Single ones keep order."""
    stacks = []
    for alike in grouped(jobs, lambda job: _kind(job) if _most(job) > 1 else id(job)):
        # Equal rates share a call of the optimizer; and every process locks folders in one order.
        alike.sort(key=lambda job: (job.config["lr"], job.config["seed"]))
        count = -(-len(alike) // _most(alike[0]))
        bounds = [len(alike) * index // count for index in range(count + 1)]
        stacks += [alike[start:end] for start, end in itertools.pairwise(bounds)]
    return stacks


def obstacle_to_stacking(stack: Sequence[Planned], device: torch.device) -> str | None:
    """Found by trying, with two of the runs and before any folder is opened."""
    kind = _kind(stack[0])
    if kind not in _OBSTACLES:
        with collected_afterwards():
            _OBSTACLES[kind] = _obstacle([stack[0], stack[-1]], device)
    return _OBSTACLES[kind]


def _obstacle(jobs: Sequence[Planned], device: torch.device) -> str | None:
    loops = []
    if cause := impure_code(checked(jobs[0].config)):
        return cause  # without building it, which would move any state that its class keeps
    try:
        for job in jobs:
            settings = checked(job.config | {"compile": False, "cuda_graphs": False})
            parts = assemble(settings, load_data(settings), device)
            loops.append(Loop(settings, parts, lambda record: None, runs=len(jobs)))
        RunStack(loops, every_size=False)
    except Untraceable as cause:
        return str(cause)
    except Exception as error:
        return f"trying to stack them raises {type(error).__name__}"  # which each will record
    finally:
        for loop in loops:
            loop.parts.rule.remove()
    return None


def _kind(job: Planned) -> str:
    return json.dumps(
        {key: value for key, value in job.config.items() if key not in ("seed", "lr")}
    )


def _most(job: Planned) -> int:
    return job.config.get("stack", 1)
