"""From format 2, which version 0.2.0 wrote at commit b74b44a, to format 3."""

import math
import re
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_CHAINS = ("mlp", "cnn", "wide_cnn", "small_cnn", "lenet", "topology")
# Our data sets' classes, training samples, and the test accuracy that a lucky guess reaches.
_KNOWN_DATA = {
    "fa_runner.data.digits": (10, 1294, 15.02),
    "fa_runner.data.mnist": (10, 54_000, 11.53),
    "fa_runner.data.fashion_mnist": (10, 54_000, 10.7),
    "fa_runner.data.cifar10": (10, 45_000, 10.7),
    "fa_runner.data.cifar100": (100, 45_000, 1.23),
}


def next_result(result: Record, folder: Path) -> Record:
    new = _for_marks(result) | result | {"config": _config(result["config"])}
    version = new.pop("same_as_version", None) or result.get("versions", {}).get("fa-runner")
    # A run has its part's second revision already if that computes the same for it.
    revisions = {
        "mode": 2 if _is_sound_softhebb(result) else 1,
        "model": 2 if _is_own_model_with_sound_taps(result) else 1,
        "dataset": 1,
        "loop": 0 if version == "0.1.0" else 1,  # which 0.2.0 has corrected
    }
    return new | {"revisions": revisions}


def _is_sound_softhebb(result: Record) -> bool:
    """An epoch before the output layer had learned could be the best, and use up the patience."""
    config = result["config"]
    if config.get("mode", {}).get("_target_") != "fa_runner.rules.SoftHebb":
        return False
    if result["status"] != "finished":
        return not config["patience"]
    return not 0 < result["best_epoch"] <= config["mode"]["unsupervised_epochs"]


def _is_own_model_with_sound_taps(result: Record) -> bool:
    """A tap that missed a layer's spikes stood right at the output of a layer."""
    target = result["config"].get("model", {}).get("_target_")
    if not target or target.startswith(("fa_runner.", "torch.")):
        return False
    wiring = result.get("wiring", [])
    products = {wire["layer"] for wire in wiring if wire["kind"].startswith(("linear", "conv"))}
    taps = {tap for wire in wiring for tap in re.findall(r"at tap ([^\s,;]+)", wire["signal"])}
    return taps.isdisjoint(products)


def _for_marks(result: Record) -> Record:
    """What the config tells of chance, and of the epochs before the output layer learns."""
    config = result["config"]
    known = {"freezes_after": config.get("mode", {}).get("unsupervised_epochs")}
    data = _KNOWN_DATA.get(config.get("dataset", {}).get("_target_"))
    if data is None or (config.get("metric") or {}).get("select"):
        return known
    classes, samples, accuracy = data
    chance = {
        "levels": {"accuracy": accuracy},
        "train_loss": math.log(classes) if config.get("loss") in ("auto", "ce") else None,
        "train_rows": min(samples, config.get("subset") or samples),
    }
    return known | {"chance": chance}


def next_checkpoint(checkpoint: Record, result: Record) -> Record:
    return checkpoint | _published_inputs(checkpoint) | {"config": _config(checkpoint["config"])}


def _published_inputs(checkpoint: Record) -> Record:
    """No library prepared images, texts were tidied, and a tokenizer had no options."""
    encoding = dict(checkpoint["encoding"])
    if "tokenizer" in encoding:
        encoding["tokenizer_options"] = {"segments": ()}
    if "text_column" in encoding:
        encoding["as_written"] = False
    blueprint = checkpoint["blueprint"]
    config = (blueprint or {}).get("config", {})
    if config.get("pad_token_id") is None and isinstance(config.get("eos_token_id"), list):
        blueprint = blueprint | {"config": config | {"pad_token_id": 0}}
    scaling = {"input_processor": None, "input_pads_first": False}
    return {"encoding": encoding, "blueprint": blueprint, **scaling}


def _config(config: Record) -> Record:
    """With the values that it behaved as if it had."""
    new = dict(config)
    if config.get("mode", {}).get("_target_") == "fa_runner.rules.FF":
        new["mode"] = config["mode"] | {"label": "first_inputs"}
    if config.get("mode", {}).get("_target_") == "fa_runner.rules.MeZO":
        new["mode"] = config["mode"] | {"dropout": True}
    model = config.get("model", {})
    kind = str(model.get("_target_")).removeprefix("fa_runner.models.")
    if kind in (*_CHAINS, "lstm", "gru") and model.get("init", "default") == "default":
        new["model"] = model | {"init": "pytorch" if _is_deep(kind, model) else "default"}
    return new


def _is_deep(kind: str, model: Record) -> bool:
    """Whether `init=default` is no longer PyTorch's draw for this model."""
    if kind not in _CHAINS:
        return model.get("depth", 1) > 2
    if kind in ("small_cnn", "lenet"):
        hidden = 3
    elif kind == "topology":
        hidden = len(re.findall("CONV|FC", str(model["spec"]).upper())) - 1
    else:
        hidden = model.get("depth") or len([*model.get("channels", ()), *model["hidden"]])
    most_hidden = 1 if model.get("activation") == "sigmoid" else 3
    return model.get("norm") != "batch" and hidden > most_hidden
