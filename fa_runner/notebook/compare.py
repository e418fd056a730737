"""`fa_runner.compare`: from its arguments to the sweep that `fa-run -m` would run."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from fa_runner.config.given_code import importable
from fa_runner.config.sources import start_hydra
from fa_runner.config.sweep import plan_sweep
from fa_runner.data.in_memory import holding
from fa_runner.errors import SetupError
from fa_runner.jobs.command import carry_out
from fa_runner.jobs.process import new_output_dir
from fa_runner.jobs.provenance import invocation
from fa_runner.notebook.advice import in_pythons_terms
from fa_runner.notebook.choices import Choices
from fa_runner.notebook.datasets import data_settings, rename_in_runs
from fa_runner.notebook.host import process_restored
from fa_runner.notebook.overrides import overrides_for, seed_list
from fa_runner.notebook.results import Results
from fa_runner.ranks import world_size
from fa_runner.report.background import Drawing

Builder = str | Callable[..., Any]
_ABOUT_LAYOUT = (
    "Arrays are read as images or vectors of real numbers. For others, give "
    "dataset.layout=sequence or dataset.layout=tokens, or else a TensorDataset."
)


def compare(
    modes: str | type | Iterable[str | type],
    *,
    model: Builder | Iterable[Builder] | None = None,
    dataset: Any = None,
    target: Any = None,
    data_name: str | None = None,
    seeds: int | Iterable[int] | None = None,
    lr: float | str | Iterable[float] | None = "search",
    output_dir: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Results:
    """Train a model under each of the `modes`, as `fa-run -m` does, and give the comparison.

    A mode is a rule's name or class. `model` is a name, or a function or class that builds a
    module. `dataset` is a name, a pair of arrays or tensors, a DataFrame with its `target` column,
    a Dataset, or a dict of splits. `data_name` is what tables and figures call such data. `seeds`
    is a count or a list. Any other setting is a keyword, whose list is swept, and a dotted one
    goes into `settings`.

    The runs that `output_dir` has are skipped or resumed, unless their code or data was edited.
    """
    named = {"mode": modes, "model": model, "seed": seed_list(seeds), "output_dir": output_dir}
    named = {key: value for key, value in named.items() if value is not None}
    with process_restored(), in_pythons_terms(), tempfile.TemporaryDirectory() as folder:
        if world_size() > 1:
            raise SetupError("compare trains in one process. For several ranks, use torchrun.")
        given = _joined(named, keywords, settings or {})
        if "lr" not in given or lr != "search":
            given = _joined(given, {} if lr is None else {"lr": lr})
        choices = Choices(Path(folder), given)
        about_data, held = data_settings(dataset, target, data_name, choices)
        overrides = overrides_for(_joined(given, about_data), choices)
        named_path = about_data.get("dataset.path") if data_name else None
        with importable(choices.code), holding(held):
            try:
                return _run(overrides, choices.folder, named_path)
            except SetupError as error:
                if about_data.get("dataset") != "npz" or "fails on an example" not in str(error):
                    raise
                raise SetupError(f"{error}\n{_ABOUT_LAYOUT}") from error


def _joined(*parts: Mapping[str, Any]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for part in parts:
        if not isinstance(part, Mapping) or not all(isinstance(key, str) for key in part):
            raise SetupError("settings must be a dict such as {'mode.gain': 2}.")
        if twice := sorted(joined.keys() & part.keys()):
            raise SetupError(f"{twice[0]} is given twice.")
        joined |= part
    return joined


def _run(overrides: list[str], config_dir: Path, named_path: str | None) -> Results:
    hydra = start_hydra(config_dir)
    sweep = plan_sweep(hydra, overrides, True, new_output_dir())
    if sweep.through_hydra:
        raise SetupError("Hydra's launchers and callbacks work only under fa-run.")
    sweep.record(invocation(["fa_runner.compare", *overrides], Path.cwd(), []))
    config = sweep.jobs[0].config
    if named_path and not config["dry_run"]:
        rename_in_runs(Path(config["output_dir"]), named_path, config["dataset"].get("target"))
    try:
        ending = carry_out(hydra, sweep, [], Drawing(), None)
    except KeyboardInterrupt as interruption:
        interruption.add_note(
            f"To go on, repeat the call with output_dir={config['output_dir']!r}."
        )
        raise
    if config["dry_run"]:
        return Results([])
    return Results([Path(config["output_dir"])], config["tune"], ending.folders)
