"""Every private API of Hydra that we use. They are why its version is pinned below 1.4."""

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobRuntime
from hydra.types import HydraContext, RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig
from omegaconf.basecontainer import BaseContainer

from fa_runner.errors import SetupError

__all__ = [
    "FileSource",
    "Hydra",
    "HydrasLoop",
    "create_hydra",
    "create_loader",
    "hydra_restored",
]


class FileSource(FileConfigSource):
    def file_of(self, config_path: str) -> Path:
        """Hydra itself lists a .yml file, and then does not find it."""
        usual = Path(self.path, self._normalize_file_name(config_path.removesuffix(".yml")))
        short = usual.with_suffix(".yml")
        if usual.is_file() and short.is_file():
            raise SetupError(f"There is both {usual} and {short.name}. Keep one of them.")
        return short if short.is_file() else usual

    def is_config(self, config_path: str) -> bool:
        return self.file_of(config_path).is_file()


class HydrasLoop:
    """Hydra's launcher and callbacks, without its sweeper, which takes no jobs in rounds."""

    def __init__(
        self, hydra: Hydra, overrides: list[str], multirun: bool, task: Callable[[DictConfig], Any]
    ) -> None:
        self._config = config = hydra.compose_config("config", overrides, RunMode.MULTIRUN, True)
        config.hydra.mode = RunMode.MULTIRUN if multirun else RunMode.RUN
        self._multirun = multirun
        self._callbacks = Callbacks(config)
        context = HydraContext(hydra.config_loader, self._callbacks)
        self._launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=task, config=config
        )
        self.most_at_once: int | None = config.hydra.sweeper.max_batch_size
        self._last = JobReturn()
        start = self._callbacks.on_multirun_start if multirun else self._callbacks.on_run_start
        start(config=config, config_name="config")

    def launch(self, jobs: Sequence[Sequence[str]], first_number: int) -> Sequence[JobReturn]:
        try:
            returns = self._launcher.launch(jobs, first_number)
        except Exception as error:
            _wait_for_submitted(error)
            raise
        self._last = returns[-1]
        return returns

    def close(self) -> None:
        if self._multirun:
            self._callbacks.on_multirun_end(config=self._config, config_name="config")
        else:
            self._callbacks.on_run_end(self._config, config_name="config", job_return=self._last)


def _wait_for_submitted(error: Exception) -> None:
    """The submitit launcher gives up at the first lost job, and tells nobody of the rest."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("hydra_plugins.hydra_submitit"):
            for job in frame.f_locals.get("jobs", ()):
                job.wait()


def create_hydra(source: type[FileSource], built_in: Path, own: Path | None) -> Hydra:
    """Built by hand, because `hydra.main` owns the arguments, the errors and the exit status."""
    search_path = _search_path(source, built_in)
    if own is not None:
        search_path.prepend("command-line", f"{source.scheme()}://{own}")
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2("fa-run", search_path)


_counting = threading.Lock()
_calls: list[ExitStack] = []  # one entry for each call that is under way, and all the same


@contextmanager
def hydra_restored() -> Iterator[None]:
    """Sets a caller's own Hydra aside. The last call to end gives it back, with its resolvers."""
    with _counting:
        undoing = _calls[0] if _calls else ExitStack()
        if not _calls:
            undoing.enter_context(_hydra_set_aside())
        _calls.append(undoing)
    try:
        yield
    finally:
        with _counting:
            _calls.pop()
            if not _calls:
                undoing.close()


@contextmanager
def _hydra_set_aside() -> Iterator[None]:
    kinds = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
    instances = Singleton._instances
    theirs: dict[type, Any] = {kind: instances.pop(kind) for kind in kinds if kind in instances}
    resolvers = dict(BaseContainer._resolvers)
    try:
        yield
    finally:
        for kind in kinds:
            instances.pop(kind, None)
        instances.update(theirs)
        BaseContainer._resolvers.clear()
        BaseContainer._resolvers.update(resolvers)


def create_loader(source: type[FileSource], folder: Path) -> ConfigLoader:
    """One that sees this folder alone, and leaves the command's own Hydra as it is."""
    return ConfigLoaderImpl(_search_path(source, folder))


def _search_path(source: type[FileSource], folder: Path) -> ConfigSearchPath:
    Plugins.instance().register(source)
    return create_config_search_path(f"{source.scheme()}://{folder}")
