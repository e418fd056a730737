"""Where configs are found, and how their files are read."""

import codecs
import copy
import functools
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fa_runner.config.resolve import OWN_VALUES
from fa_runner.config.schema import GROUPS
from fa_runner.errors import SetupError, first_line

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package, and a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


class YamlSource(FileConfigSource):
    """Hydra's own reader silently misses a `@package` header that follows a BOM or a comment."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            raise ConfigLoadError(f"Config not found: {path}")
        config, package = _parse(path, path.read_bytes())
        if package is None and config_path.startswith("experiment/"):
            package = "_global_"
        config = copy.deepcopy(config)
        if package is None and config_path.partition("/")[0] in GROUPS:
            config[OWN_VALUES] = {
                k: v for k, v in config.items_ex(resolve=False) if k != "defaults"
            }
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})


@functools.lru_cache(maxsize=256)
def _parse(path: Path, content: bytes) -> tuple[DictConfig, str | None]:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
        config = OmegaConf.create(text)
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8. Save it in that encoding.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise SetupError(f"{path} is not a valid config: {first_line(error)}") from None
    if not isinstance(config, DictConfig) or not config:
        raise SetupError(f"{path} must hold keys and values, but is empty or a list.")
    comments = (
        line.strip().lstrip("#").split() for line in text.splitlines() if line.lstrip()[:1] == "#"
    )
    return config, next((w[1] for w in comments if len(w) == 2 and w[0] == "@package"), None)


def start_hydra(config_dir: Path | None) -> Hydra:
    """Built by hand, because `hydra.main` owns the arguments, the errors and the exit status."""
    SourcesRegistry.instance().register(YamlSource)
    search_path = create_config_search_path(f"yaml://{CONF}")
    if config_dir is not None:
        if not config_dir.is_dir():
            raise SetupError(f"--config-dir {config_dir} is not a folder.")
        search_path.prepend("command-line", f"yaml://{config_dir.resolve()}")
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2("fa-run", search_path)
