"""One job before it runs, and composing many of them quickly."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.overrides import compose, parsed
from fa_runner.config.resolve import plain_config


@dataclass(frozen=True)
class Planned:
    config: dict[str, Any]
    overrides: list[str]  # from which Hydra composes it
    varied: list[str]  # those of them that the sweep's other jobs do not all share


class Composer:
    """Composing is slow, so jobs that differ only in seed and rate share one composition."""

    def __init__(self, hydra: Hydra, overrides: Sequence[str]) -> None:
        self._hydra = hydra
        self.parser = OverridesParser.create(config_loader=hydra.config_loader)
        self._searchpath = [o for o in overrides if o.startswith("hydra.searchpath")]
        self._composed = functools.lru_cache(maxsize=64)(self._compose)

    def config(self, overrides: Sequence[str]) -> dict[str, Any]:
        light = [override for override in overrides if override.startswith(("seed=", "lr="))]
        config, choices = self._composed(*(o for o in overrides if o not in light))
        for override in parsed(self.parser, light):
            config[override.key_or_group] = override.value()
        return plain_config(config, choices, overrides)

    def _compose(self, *overrides: str) -> tuple[DictConfig, Any]:
        whole = compose(self._hydra, [*overrides, *self._searchpath], RunMode.RUN)
        keys = [str(key) for key in whole if key != "hydra"]
        return OmegaConf.masked_copy(whole, keys), whole.hydra.runtime.choices
