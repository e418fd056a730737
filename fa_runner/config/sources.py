"""Where configs are found, and how their files are read."""

import copy
import functools
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml.reader import Reader, ReaderError

from fa_runner.config.hydra_compat import FileSource, Hydra, create_hydra
from fa_runner.config.interpolation import OWN_VALUES
from fa_runner.config.rates import preset_lookup
from fa_runner.errors import SetupError, first_line
from fa_runner.files import CONF
from fa_runner.store.format import GROUPS

# The keys of these mappings are names, which may have dots of their own.
_BY_NAME = ("mode.layers", "lr_scale", "hydra.sweeper.params", "hydra.job.env_set")
_MOST_LEVELS = 32


def nested(content: dict[Any, Any], package: str = "") -> dict[Any, Any]:
    """`package` is where the content will stand in the config."""
    tree: dict[Any, Any] = {}
    for key, value in content.items():
        path = f"{package}.{key}" if package else str(key)
        head, dot, rest = str(key).partition(".")
        if dot:
            key = head
            value = {rest: value}
            path = path.removesuffix(f".{rest}")
        # Below an option of a group, a mapping is the target's own business.
        ours = dot or path in (*GROUPS, "vars") or path.partition(".")[0] == "hydra"
        if isinstance(value, dict) and ours and path not in _BY_NAME:
            value = nested(value, path)
        tree[key] = _merged(tree[key], value, path) if key in tree else value
    return tree


def _merged(first: Any, second: Any, path: str) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        if path in GROUPS:
            raise SetupError(
                f"{path} must be chosen: list `- override /{path}: <name>` in defaults."
            )
        raise SetupError(f"{path} is given twice.")
    shared = {k: _merged(first[k], v, f"{path}.{k}") for k, v in second.items() if k in first}
    return first | second | shared


class YamlSource(FileSource):
    """Hydra's own reader silently misses a `@package` header that follows a BOM or a comment."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file_of(config_path)
        if not path.is_file():
            raise ConfigLoadError(f"Config not found: {path}")
        try:
            config, package = _parse(path, path.read_bytes(), config_path.rpartition("/")[0])
            config = copy.deepcopy(config)
        except RecursionError:  # from dotted keys or aliases
            raise SetupError(f"{path} is nested too deeply.") from None
        # Set in the preset's own place, so that a file that builds on it inherits or replaces it.
        if "lr" not in config and (lookup := preset_lookup(path)):
            config.lr = lookup
        if "lr" in config and "lr_source" not in config and package == "_global_":
            config.lr_source = None  # what an earlier file said was of another rate
        if package is None and config_path.partition("/")[0] in GROUPS:
            config[OWN_VALUES] = {
                k: v for k, v in config.items_ex(resolve=False) if k != "defaults"
            }
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})


@functools.lru_cache(maxsize=256)
def _parse(path: Path, content: bytes, group: str) -> tuple[DictConfig, str | None]:
    text = _text_of(path, content)
    try:
        # YAML takes it for a letter, so it would show as some other fault.
        if space := re.search(r"^(?:[ ]*|[^#'\"\n]*[:-])\xa0", text, re.MULTILINE):
            number = text.count("\n", 0, space.start()) + 1
            raise SetupError(f"{path}, line {number} has a no-break space. Type a plain one.")
        _require_shallow(path, text)
        config = OmegaConf.create(text)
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
    package = next((w[1] for w in comments if len(w) == 2 and w[0] == "@package"), None)
    if package is None and group.partition("/")[0] == "experiment":
        package = "_global_"
    place = (package or group.replace("/", ".")).removeprefix("_global_").lstrip(".")
    written: Any = OmegaConf.to_container(config)
    try:
        return OmegaConf.create(nested(written, place)), package
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def _text_of(path: Path, content: bytes) -> str:
    """PyYAML's reader keeps the BOM, and marks the end with a NUL."""
    try:
        return Reader(content).prefix(len(content)).strip("\ufeff\0")
    except ReaderError as error:
        raise SetupError(
            f"{path} is not plain text in UTF-8. Save it in that encoding ({first_line(error)})."
        ) from None


def _require_shallow(path: Path, text: str) -> None:
    """OmegaConf recurses, many calls for each level. PyYAML's parser does not."""
    depth = 0
    for event in yaml.parse(text):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MOST_LEVELS:
            raise SetupError(f"{path} is nested too deeply: the most is {_MOST_LEVELS} levels.")


def start_hydra(config_dir: Path | None) -> Hydra:
    if config_dir is not None and not config_dir.is_dir():
        raise SetupError(f"--config-dir {config_dir} is not a folder.")
    return create_hydra(YamlSource, CONF, config_dir and config_dir.resolve())
