"""Every private API of Hydra that we use. They are why its version is pinned below 1.4."""

from pathlib import Path
from typing import Any

import hydra.utils
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override

__all__ = ["FileSource", "Hydra", "create_hydra", "each_combination", "import_object"]


class FileSource(FileConfigSource):
    def file_of(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))


def create_hydra(source: type[FileSource], built_in: Path, own: Path | None) -> Hydra:
    """Built by hand, because `hydra.main` owns the arguments, the errors and the exit status."""
    SourcesRegistry.instance().register(source)
    search_path = create_config_search_path(f"{source.scheme()}://{built_in}")
    if own is not None:
        search_path.prepend("command-line", f"{source.scheme()}://{own}")
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2("fa-run", search_path)


def each_combination(overrides: list[Override]) -> list[list[str]]:
    return BasicSweeper.split_arguments(overrides, None)[0]


def import_object(path: str) -> Any:
    """Unlike `hydra.utils.get_object`, this logs no error of its own."""
    return hydra.utils._locate(path)
