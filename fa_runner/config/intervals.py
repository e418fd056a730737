"""The intervals of a search, as in `lr=tag(log,interval(1e-5,1e-1))`."""

import math
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Override

from fa_runner.errors import SetupError


@dataclass(frozen=True)
class Interval:
    key: str  # as it was typed, with any + or ++
    low: float
    high: float
    log: bool
    whole: bool

    @classmethod
    def of(cls, override: Override) -> "Interval":
        sweep: Any = override.value()
        low, high, line = sweep.start, sweep.end, override.input_line
        if override.key_or_group in ("seed", "mode.seed"):
            raise SetupError(f"{line}: seeds are averaged, not searched. List them.")
        if unknown := sorted(sweep.tags - {"log"}):
            raise SetupError(f"{line}: unknown tag '{unknown[0]}'. The only tag is log.")
        if not -math.inf < low < high < math.inf:
            raise SetupError(f"{line}: an interval goes from a number up to a larger one.")
        if sweep.tags and low <= 0:
            raise SetupError(f"{line}: an interval with the tag log must lie above 0.")
        return cls(override.get_key_element(), low, high, bool(sweep.tags), isinstance(low, int))

    @property
    def name(self) -> str:
        return self.key.lstrip("+").removeprefix("vars.")

    def at(self, position: float) -> float:
        """The value that lies this share of the way from the low end to the high one."""
        if self.log:
            return self.rounded(self.low * (self.high / self.low) ** position)
        return self.rounded(self.low + position * (self.high - self.low))

    def rounded(self, value: float) -> float:
        """To three digits of the interval's width, so that a table can print what ran."""
        if self.whole:
            return round(value)
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        digits = 3 + max(0, round(math.log10(narrowness)))
        return min(max(float(f"{value:.{digits}g}"), self.low), self.high)

    def override(self, value: float) -> str:
        return f"{self.key}={value!r}"
