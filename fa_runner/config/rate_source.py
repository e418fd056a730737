"""Where a config's learning rate comes from, and what a deep MLP takes of a borrowed one."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fa_runner.config.defaults import composed_config
from fa_runner.config.rates import is_looked_up, rate_table
from fa_runner.schema import is_incidental
from fa_runner.store.format import GROUPS, settings_of

Config = Mapping[str, Any]

# These change only the rounding or what is measured.
_HARMLESS = (
    "alignment.every",
    "alignment.samples",
    "mode.seed",
    "top_k",
    "compile",
    "cuda_graphs",
    "deterministic",
)
# A published rate was not chosen by a run's own metric.
_HARMLESS_IF_PUBLISHED = (*_HARMLESS, "metric")
# Not those that only carry an option to the swept choices that have it.
_OWN_VARIABLE = re.compile(rf"vars\.(?!({'|'.join(GROUPS)})\.)")


def stated_source(
    rate_as_written: object, claim: str | None, overrides: Sequence[str], has_preset: bool
) -> str:
    """What the files and the command say. `claim` is the `lr_source` beside the rate."""
    typed = {override.partition("=")[0].lstrip("+~") for override in overrides}
    through_variable = "vars." in str(rate_as_written) and any(map(_OWN_VARIABLE.match, typed))
    if "lr" in typed or through_variable:
        return "given"
    if claim is None:
        return "borrowed" if is_looked_up(rate_as_written) else "given"
    if claim == "published" and _leaves_protocol(typed, has_preset):
        return "borrowed"
    return claim


def _leaves_protocol(typed: set[str], has_preset: bool) -> bool:
    """The table does not know a user's protocol, so what is typed over it has to tell."""
    free = {"experiment", "mode", *_HARMLESS_IF_PUBLISHED}
    if not has_preset:
        free |= {"dataset", "model", "optimizer"}
    return not all(is_incidental(key) or key.startswith("hydra") for key in typed - free)


def source_in_table(config: Config) -> str:
    """A rate is tuned or published for the very setting of its entry, and else borrowed."""
    if config["dataset"].get("path"):  # nothing says that it is the file that we had
        return "borrowed"
    rule = config["mode"]["name"]
    for entry in rate_table().entries.values():
        if entry.tuned.get(rule) == config["lr"] and _is_among(config, entry.settings, _HARMLESS):
            return "tuned"
        is_its_rate = entry.published.get(rule) == config["lr"]
        if is_its_rate and _is_among(config, entry.settings, _HARMLESS_IF_PUBLISHED):
            return "published"
    return "borrowed"


def _is_among(config: Config, settings: Sequence[str], harmless: Sequence[str]) -> bool:
    def deciding(whole: Config) -> dict[str, Any]:
        return {
            key: value
            for key, value in settings_of(whole).items()
            if key not in harmless and key.partition(".")[0] not in harmless
        }

    rule = f"mode={config['mode']['name']}"
    own = deciding(config)
    return any(deciding(composed_config(*setting.split(), rule)) == own for setting in settings)


def rate_for_depth(config: Config) -> float:
    """Our rates are for a few layers. Under them, backprop falls to chance in a deep MLP.

    On MNIST, that began where the roots of the widths summed to about 200, at widths of 32 to 500.
    """
    model = config["model"]
    rate = config["lr"]
    if model.get("_target_") != "fa_runner.models.mlp" or model.get("init") != "default":
        return rate
    widths = model["hidden"] if model["hidden"] is not None else [model["width"]] * model["depth"]
    size = sum(math.sqrt(width) for width in widths)
    is_deep = len(widths) > 3 and size > 100 and model.get("norm") != "batch"
    if is_deep and config["mode"]["name"] in rate_table().slower_at_depth:
        return float(f"{rate * 100 / size:.2g}")
    return rate
