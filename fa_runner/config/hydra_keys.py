"""What the keys under `hydra` ask for. Each is honoured or refused."""

from collections.abc import Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fa_runner.errors import SetupError, first_line

_UNSET = {"run": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "sweep": "${output_dir}"}


def asked_folder(master: DictConfig, overrides: Sequence[str], multirun: bool) -> str | None:
    """`hydra.run.dir` or `hydra.sweep.dir`, if it is to stand for `output_dir`."""
    kind, other = ("sweep", "run") if multirun else ("run", "sweep")
    key, typed = f"hydra.{kind}.dir", {o.partition("=")[0].lstrip("+") for o in overrides}
    if f"hydra.{other}.dir" in typed and key not in typed:
        raise SetupError(
            f"hydra.{other}.dir has no effect {'with' if multirun else 'without'} -m. "
            f"Use {key} or output_dir."
        )
    # Beside output_dir, it still says where a launcher keeps its own files.
    if {key, "output_dir"} <= typed and master.hydra.runtime.choices["hydra/launcher"] == "basic":
        raise SetupError(f"{key} and output_dir mean the same. Give one of them.")
    given = _as_written(master, kind)["dir"] != _UNSET[kind]
    if not given or "output_dir" in typed or (master.output_dir and key not in typed):
        return None
    try:
        HydraConfig.instance().set_config(master.copy())
        return str(master.hydra[kind].dir)
    except OmegaConfBaseException as error:
        raise SetupError(f"Cannot work out {key}: {first_line(error)}") from None


def needs_hydras_loop(master: DictConfig) -> bool:
    """Whether anything is asked for that Hydra does around each job. It is slower than ours."""
    hydra, choices = master.hydra, master.hydra.runtime.choices
    if choices["hydra/sweeper"] != "basic":
        raise SetupError("Only Hydra's basic sweeper is supported. To search, use search.trials.")
    logs = any(choices[f"hydra/{kind}_logging"] not in ("none", None) for kind in ("job", "hydra"))
    uses_job_folder = hydra.job.chdir or hydra.output_subdir is not None or logs
    if _as_written(master, "sweep")["subdir"] != "." and not uses_job_folder:
        raise SetupError("hydra.sweep.subdir has no effect: each run has its folder under runs/.")
    asked = uses_job_folder or hydra.verbose or hydra.callbacks or hydra.job.env_set
    return bool(asked or hydra.sweeper.max_batch_size or choices["hydra/launcher"] != "basic")


def shared_environment(master: DictConfig) -> dict[str, str]:
    """The part of `hydra.job.env_set` that is the same for all jobs."""
    written = _as_written(master, "job")["env_set"]
    return {name: str(value) for name, value in written.items() if "${" not in str(value)}


def _as_written(master: DictConfig, section: str) -> Any:
    return OmegaConf.to_container(master.hydra[section], resolve=False)
