"""Settings and their values in a reader's words. A key that has no entry gets words of its own."""

import json
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from fa_runner.report.text import typeset

_CHOICES = {
    "mode.name": {
        "BP": "Backprop",
        "noisyDFA": "Noisy DFA",
        "KP": "Kolen–Pollack",
        "WM": "Weight mirror",
        "local": "Local (pred)",
        "predsim": "Local (predsim)",
        "PC": "Predictive coding",
        "PCALM": "PC-ALM",
        "EP": "Equilibrium prop.",
        "DTP": "Target prop. (DTP)",
        "FF": "Forward-Forward",
        "NP": "Node perturbation",
        "shallow": "Shallow",
        "untrained": "Untrained",
    },
    "dataset.name": {
        "digits": "Digits",
        "mnist": "MNIST",
        "fashion_mnist": "Fashion-MNIST",
        "cifar10": "CIFAR-10",
        "cifar100": "CIFAR-100",
        "synth_classification": "Synthetic classes",
        "synth_regression": "Synthetic regression",
    },
    "model.name": {
        **{name: name.upper() for name in ("mlp", "cnn", "lstm", "gru")},
        "small_mlp": "Small MLP",
        "resmlp": "Residual MLP",
        "lenet": "LeNet",
        "wide_cnn": "Wide CNN",
        "hebb_cnn": "SoftHebb CNN",
        "small_cnn": "Small CNN",
        "resnet20": "ResNet-20",
        "resnet32": "ResNet-32",
        "resnet56": "ResNet-56",
        "vit": "ViT",
        "transformer": "Transformer",
        "topology": "Plain network",
    },
    "optimizer.name": {
        **{name: name.upper() for name in ("sgd", "nag")},
        "adam": "Adam",
        "adamw": "AdamW",
        "rmsprop": "RMSprop",
        "muon": "Muon",
    },
    "preconditioner.name": {"kfac": "K-FAC"},
    "parallel": {"pipeline": "yes"},
    "mode.inner": {"BP": "backprop"},
    "mode.distribution": {"he_uniform": "He uniform", "he_normal": "He normal", "xavier": "Xavier"},
    "model.init": {"pytorch": "PyTorch's", "he_uniform": "He uniform", "xavier": "Xavier"},
    "model.activation": {
        "relu": "ReLU",
        "leaky_relu": "leaky ReLU",
        "gelu": "GELU",
        "elu": "ELU",
        "silu": "SiLU",
    },
    "loss": {"ce": "cross-entropy", "bce": "binary cross-entropy", "mse": "mean squared error"},
}

_KEYS = {
    "mode.name": "rule",
    "dataset.name": "data set",
    "scheduler.name": "schedule",
    "lr": "learning rate",
    "output_lr": "rate of the output layer",
    "val_fraction": "validation share",
    "clip_norm": "limit on the gradient's norm",
    "top_k": "k of the top-k accuracy",
    "init_digest": "first weights",
    "loss._target_": "loss",
    "metric._target_": "metric",
    "metric.name": "metric's name",
    "stages": "pipeline ranks",
    "parallel": "pipeline",
    "micro_batches": "micro-batches",
    "ranks": "data-parallel processes",
    "mode.inner": "rule within blocks",
    "mode.parts": "number of parts",
    "mode.distribution": "feedback distribution",
    "mode.fan": "feedback fan",
    "mode.gain": "feedback gain",
    "mode.seed": "feedback seed",
    "mode.sparsity": "feedback sparsity",
    "mode.noise_mean": "feedback noise mean",
    "mode.noise_std": "feedback noise deviation",
    "mode.share_feedback": "shared feedback",
    "mode.backprop": "layers left to backprop",
    "mode.output": "output used",
    "mode.error_at": "error taken at",
    "mode.rate": "rule's own rate",
    "mode.steps": "relaxation steps",
    "mode.samples": "perturbations",
    "mode.momentum": "states' momentum",
    "model.hidden": "hidden widths",
    "model.init": "initialisation",
    "model.norm": "normalisation",
    "model.arch": "architecture",
    "model.lora": "LoRA rank",
    "model.lora_targets": "LoRA layers",
    "model.spec": "layers",
    "model.gain": "initial gain",
    "dataset.target": "target column",
    "dataset.test_fraction": "test share",
    "dataset.standardize": "standardisation",
    "dataset.flip": "random flips",
    "dataset.crop": "random shift",
    "dataset.group": "split by",
    "dataset.drop": "columns left out",
    "dataset.missing": "codes for gaps",
    "dataset.val_path": "validation file",
    "dataset.test_path": "test file",
    "scheduler.warmup": "warm-up share",
}
# Mappings whose keys are a user's names, which stay as they are.
_BY_NAME = {
    "mode.layers.": "rule of {}",
    "lr_scale.": "factor on the rate of {}",
    "dataset.missing.": "codes for gaps in {}",
    "dataset.label_words.": "word for class {}",
}
_OWNERS = {"mode": "rule", "dataset": "data set", "scheduler": "schedule"}
_OF_THEIR_OWNER = {
    "_target_": "class",
    "_code_": "code",
    "_revision_": "revision",
    "_split_": "split",
    "_weights_": "weights",
}
_ABBREVIATIONS = {"lr": "rate", "std": "deviation", "val": "validation", "init": "initialisation"}
# What null stands for, where "none" would mislead.
_UNSET = {
    "subset": "all",
    "parallel": "no",
    "mode.taps": "automatic",
    "mode.parts": "one for each block",
    "mode.steps": "by depth",
    "model.lora_targets": "default",
}


def key_in_words(key: str) -> str:
    key = key.lstrip("+").removeprefix("vars.")
    if key in _KEYS:
        return _KEYS[key]
    for prefix, phrase in _BY_NAME.items():
        if key.startswith(prefix):
            return phrase.format(key.removeprefix(prefix))
    owner, _, option = key.removesuffix(".name").rpartition(".")
    if option in _OF_THEIR_OWNER:
        option = _OF_THEIR_OWNER[option]
    elif owner in ("mode", "model", "dataset") or option == "weight_decay":
        owner = ""
    words = re.split(r"[._]+", f"{_OWNERS.get(owner, owner)} {option}".strip())
    return " ".join(_ABBREVIATIONS.get(word, word) for word in words).strip()


def value_in_words(key: str, value: Any) -> str:
    """A list or a mapping may have been turned into JSON."""
    if value is None:
        return "unlimited" if key.endswith("_bits") else _UNSET.get(key, "none")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return typeset(f"{value:.8g}")
    if isinstance(value, int):
        return typeset(f"{value:,}" if abs(value) > 9999 else str(value))
    if key == "init_digest" or key.endswith(("._code_", "._split_", "._weights_")):
        return value if value == "unknown" else value[:6]
    if isinstance(items := _as_list(value), list):
        return _list_in_words(items)
    if PurePath(str(value)).is_absolute():  # a paper should not show its author's folders
        return PurePath(value).name or value
    return _CHOICES.get(key, {}).get(str(value), str(value))


def _as_list(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _list_in_words(items: list[Any]) -> str:
    if not items:
        return "none"
    if not all(type(item) is int and item >= 0 for item in items):
        return ", ".join(value_in_words("", item) for item in items)
    if len(items) > 1 and len(set(items)) == 1:
        return f"{len(items)}×{items[0]}"
    return "-".join(map(str, items))


def listed(names: Iterable[str]) -> str:
    *first, last = dict.fromkeys(names)
    return f"{', '.join(first)} and {last}" if first else last


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
