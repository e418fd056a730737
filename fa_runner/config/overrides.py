"""Reading what was typed as Hydra's overrides and intervals, and composing a config from it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from fa_runner.config.hydra_compat import Hydra
from fa_runner.config.interpolation import OWN_VALUES
from fa_runner.config.settings import SETTINGS
from fa_runner.errors import SetupError, first_line, suggestion
from fa_runner.store.format import GROUPS, flatten

RATE_SEARCH = "lr=search"

_OPTIONAL_PATHS = ("init_from", "dataset.val_path", "dataset.test_path")
_PATH_KEYS = ("data_dir", "output_dir", "dataset.path", *_OPTIONAL_PATHS)
_NAME_KEYS = (
    *("dataset.target", "dataset.group", "dataset.sheet", "dataset.text_column"),
    *("dataset.tokenizer", "model.arch"),
)
# Here None is a name, a path, a cell's text or a choice, and null would be of no use.
_NONE_IS_TEXT = re.compile(
    r"(data_dir|output_dir|preconditioner|model\.arch|wandb\.tags|hydra\.job\.env_set.*"
    r"|dataset\.(path|target|group|missing\..*))$"
)
# These may be null as a whole, which only an agent means by None: it quotes the texts in a list.
_NONE_MAY_BE_TEXT = re.compile(r"dataset\.(sheet|text_column|missing|drop|keep|categories)$")
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""


class NoSuchOption(SetupError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def with_nulls(argument: str, from_agent: bool) -> str:
    """A W&B agent writes its values as Python does, so None is null unless it is quoted."""
    key, equals, value = argument.partition("=")
    bare = key.lstrip("+")
    if _NONE_IS_TEXT.match(bare):
        return argument
    if _NONE_MAY_BE_TEXT.match(bare):
        return f"{key}=null" if from_agent and value == "None" else argument
    openers = r"\[(,:" if "{" in value else r"\[(,"
    pattern = rf"{_QUOTED}|((?:^|[{openers}])\s*)None(?=\s*(?:$|[,\])}}]))"
    value = re.sub(pattern, lambda it: it[0] if it[1] is None else f"{it[1]}null", value)
    return f"{key}{equals}{value}"


def normalised(hydra: Hydra, argument: str, multirun: bool) -> str:
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise SetupError(f"'{argument}' is not of the form key=value. See fa-run --help.")
    bare = key.lstrip("+")
    if bare in ("experiment", *SETTINGS):
        key = bare
    elif key == f"+{bare}" and "." in bare and bare.partition(".")[0] in GROUPS:
        key = f"++{bare}"  # a preset, or one choice of a sweep, may have the option already
    elif bare.startswith(("loss.", "metric.", "lr_scale.")):
        key = f"++{bare}"  # mappings whose keys are the user's to choose
    if key == "lr" and "," in value and "search" in value.split(","):
        raise SetupError(f"{argument}: give either {RATE_SEARCH} or a list of rates.")
    if key in ("dataset.decimal", "dataset.thousands") and value == ",":
        value = "comma"
    elif (
        key in _NAME_KEYS and value != "null" and re.fullmatch(r"(?!-?\d+$)[^'\"$\[,][^,]*", value)
    ):
        value = quoted(value)  # a column's name, such as "mass (kg)"
    elif key in _PATH_KEYS and value and value[0] not in "'\"$":
        # Hydra's grammar has no room for the accents, brackets and = of real paths.
        parts = value.split(",") if multirun and key != "output_dir" else [value]
        is_optional = key in _OPTIONAL_PATHS
        value = ",".join(it if is_optional and it == "null" else quoted(it) for it in parts)
    elif key in (*GROUPS, "experiment") and re.fullmatch(r"[\w,\- ]+", value) and value != "null":
        options = hydra.config_loader.get_group_options(key)
        by_lower = {option.lower(): option for option in options}
        names = [name.strip() for name in value.split(",")]
        for name in names:
            if name.lower() not in by_lower:
                raise SetupError(f"Unknown {key} '{name}'. {suggestion(name, options)}")
        value = ",".join(dict.fromkeys(n if n in options else by_lower[n.lower()] for n in names))
    return f"{key}{equals}{value}"


def parsed(parser: OverridesParser, overrides: list[str]) -> list[Override]:
    try:
        return parser.parse_overrides(overrides)
    except HydraException as error:
        raise SetupError(
            f"Cannot read '{getattr(error, 'override', overrides)}': {first_line(error)}.\n"
            "Write lists as key=[1,2], and put a value with special characters in \"'quotes'\"."
        ) from None


def typed_keys(overrides: Sequence[str]) -> set[str]:
    return {override.partition("=")[0].lstrip("+") for override in overrides}


def compose(hydra: Hydra, overrides: list[str], mode: RunMode) -> DictConfig:
    try:
        config = hydra.compose_config("config", overrides, mode)
        if _is_pretrained(config) and not config.hydra.runtime.choices["fine_tuning"]:
            return hydra.compose_config("config", ["fine_tuning=usual", *overrides], mode)
        return config
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        hint = suggestion(name, error.options) if error.options else ""
        if group == "hydra/launcher":
            hint = "Install the launcher with the extra `joblib` or `slurm`."
        raise SetupError(f"Unknown {group or 'config'} '{name}'. {hint}") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if isinstance(error, SetupError):
            raise
        key = _unknown_key(error, overrides)
        if key is None:
            message = first_line(error)
            if error.__cause__:
                message = f"{message.rstrip('.')}: {first_line(error.__cause__)}"
            raise SetupError(message) from None
    rest = compose(hydra, [o for o in overrides if not o.startswith(f"{key}=")], mode)
    known: Any = OmegaConf.to_container(rest)
    group = key.partition(".")[0]
    typed = (key for key in flatten(known) if not re.match(f"hydra|.*{OWN_VALUES}", key))
    keys = [*GROUPS, "experiment", *typed]
    if group not in GROUPS:
        raise SetupError(f"Unknown key '{key}'. {suggestion(key, keys)}")
    options = [option for option in known[group] if option not in ("_target_", "name", OWN_VALUES)]
    lists_all = str(known[group].get("_target_")).startswith("fa_runner.data.")
    unknown = key.partition(".")[2]
    message = f"{group}={rest.hydra.runtime.choices[group]} has no option '{unknown}'. "
    if options:
        message += suggestion(unknown, options)
    if not lists_all:
        message += f"\nTo pass its target an argument that is not listed, write +{key}=…"
    raise NoSuchOption(key, message)


def _unknown_key(error: Exception, overrides: list[str]) -> str | None:
    """The typed key that the config lacks, if that is the error's cause."""
    cause = error.__cause__
    if not isinstance(cause, ConfigAttributeError | ConfigKeyError):
        return None
    keys = (override.partition("=")[0] for override in overrides)
    return next((key for key in keys if f"{key}.".startswith(f"{cause.full_key}.")), None)


def _is_pretrained(config: DictConfig) -> bool:
    """A defaults list cannot depend on a value, so the defaults for fine-tuning are added here."""
    target, *wanted = (
        OmegaConf.select(config, f"model.{key}", throw_on_resolution_failure=False)
        for key in ("_target_", "pretrained", "weights")
    )
    return str(target).startswith("fa_runner.") and any(wanted)


def only_where_it_applies(hydra: Hydra, overrides: list[str], key: str) -> list[str]:
    """The same overrides, with `key` set only for the choices that have such an option."""
    group, _, option = key.partition(".")
    rest = [o for o in overrides if not o.startswith(f"{key}=")]
    typed = next(o for o in reversed(overrides) if o not in rest).partition("=")[2]
    having = [
        f"{name}:${{vars.{key}}}"
        for name in hydra.config_loader.get_group_options(group)
        if option in compose(hydra, [f"{group}={name}"], RunMode.MULTIRUN)[group].keys()  # noqa: SIM118
    ]
    chosen = quoted(f"${{by_{group}:{{{','.join(having)}}}}}")
    return [*rest, f"++vars.{key}={typed}", f"++{key}={chosen}"]


def is_searched(override: Override) -> bool:
    return override.is_interval_sweep() or override.input_line == RATE_SEARCH


@dataclass(frozen=True)
class Interval:
    key: str  # as it was typed, with any + or ++
    low: float
    high: float
    log: bool
    whole: bool
    grows: bool = False  # while its winner lies at an edge

    @classmethod
    def of(cls, override: Override) -> "Interval":
        if override.input_line == RATE_SEARCH:
            return cls("lr", 1e-4, 1e-1, log=True, whole=False, grows=True)
        sweep: Any = override.value()
        low = sweep.start
        high = sweep.end
        line = override.input_line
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
