"""From format 1 to format 2. Version 0.1.0 wrote it at 8573b82, and with more keys at c5607d0."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fa_runner.store.format import ACCURACY, CHECKPOINT, LOSS, Scoring

Record = dict[str, Any]

# Keys that a config may lack, with the values that it behaved as if it had.
_ADDED: Record = {
    **dict.fromkeys(["clip_norm", "patience", "top_k", "lr_scale", "metric", "init_from"]),
    **{"label_smoothing": 0.0, "stack": 1, "subset": None, "lr_source": None},
}
_ADDED_TO_GROUP: dict[str, Record] = {
    "mode": {
        "share_feedback": False,
        "error_at": "output",
        "weight_bits": None,
        "weight_noise": 0.0,
    },
    "dataset": {"whiten_patches": 0, "group": "auto"},
}
_ADDED_TO_TARGET: dict[str, Record] = {
    "models.mlp": {
        "input_dropout": True,
        "bias": True,
        "init": "default",
        "zero_output": False,
        "width": None,
        "depth": None,
    },
    "training.muon.Muon": {"conv_only": False, "betas": [0.9, 0.999], "eps": 1e-8},
    "data.npz": {"splits": None, "ignore_label": None, "vocabulary": None},
    "data.csv": {"categories": [], "text_column": None, "tokenizer": None, "context": 128},
    "data.text": {"tokenizer": None},
    "models.torchvision_model": {"pretrained": False},
    "data.folder": {"splits": None},
}

_LAYERWISE = {"FA", "uSF", "frSF", "brSF", "KP", "WM"}
_WITH_HEADS = {"local", "predsim", "NDFA"}
_TAKING_ANY_LOSS = _LAYERWISE | {"BP", "shallow", "DFA", "noisyDFA", "DKP", "FDFA"}
_FOR_TAPS = ["error_at", "inner", "share_feedback", "tap_position", "taps"]
_FOR_FEEDBACK = [
    *("distribution", "error_bits", "fan", "feedback_bits", "gain"),
    *("noise_mean", "noise_std", "seed", "sparsity"),
]
_WITH_OWN_TEST_SET = {
    *("mnist", "fashion_mnist", "cifar10", "cifar100", "synth_regression", "synth_classification")
}
_SPLIT_AS_BEFORE = _WITH_OWN_TEST_SET | {"digits", "csv", "text"}


def next_result(result: Record, folder: Path) -> Record:
    config = _config(result["config"])
    new = {"checkpoint_saved": result["status"] == "finished", "ranks": 1} | result
    new["config"] = config
    if isinstance(result.get("data"), dict):
        data = {key: value for key, value in result["data"].items() if key != "former_fingerprint"}
        new["data"] = data | {"split": "random"}
    new = {"code": _unrecorded_code(config), "no_effect": _without_effect(config)} | new
    if "task" not in result and result["status"] == "finished":
        has_classes = result.get("test_accuracy") is not None
        task = ("classification", (ACCURACY, LOSS)) if has_classes else ("regression", (LOSS,))
        new["task"] = Scoring(*task).stored()
    if not _was_corrected(new, folder, is_first_commit="code" not in result):
        new["same_as_version"] = "0.2.0"
    return new


def next_checkpoint(checkpoint: Record, result: Record) -> Record:
    config = _config(checkpoint["config"])
    outputs = checkpoint["outputs"]
    lacking: Record = {
        **dict.fromkeys(["vocabulary", "input_whitening", "stored_as", "trained_on", "origin"]),
        "task": "classification" if checkpoint["classes"] else "regression",
        "target_shape": () if checkpoint["classes"] else (outputs,),
        **dict.fromkeys(["input_size", "blueprint"]),
        "per_position": False,
        "padded": False,
        "fingerprint": result.get("data", {}).get("fingerprint"),
        "leaks": [],
    }
    new: Record = lacking | checkpoint | {"config": config}
    new["encoding"] = encoding = dict(checkpoint.get("encoding") or {})
    if new["task"] == "regression" and "targets" not in encoding:  # only tables were scaled
        unscaled = {"name": None, "mean": 0.0, "scale": 1.0}
        encoding["targets"] = [unscaled] * math.prod(new["target_shape"] or (outputs,))
    if "columns" in encoding:
        encoding |= {"day_first": None, "missing": []}
    fractions = {"test": config["dataset"]["test_fraction"], "val": config["val_fraction"]}
    is_built_in = _kind(config, "dataset") in {*_WITH_OWN_TEST_SET, "digits"}
    new["holdout"] = fractions | {
        "seed": config["seed"],
        "group": "auto" if is_built_in else "none",
    }
    return new | {"split": "random", "inherited": None} | _own_prediction(new)


def migrated_rule_state(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Taps once stood only at modules. One that has moved takes the B of its place in the order."""
    before, now = ([key for key in a if key not in b] for a, b in ((saved, own), (own, saved)))
    if len(before) != len(now):
        return saved
    state = {key: value for key, value in saved.items() if key in own}
    for old, new in zip(before, now, strict=True):
        (tap, _, part) = new.rpartition("/")
        value = saved[old]
        if ":" not in tap or not old.endswith(f"/{part}") or value.numel() != own[new].numel():
            return saved
        state[new] = value.reshape(own[new].shape)
    return state


def _config(config: Record) -> Record:
    new = _ADDED | config
    for group, options in config.items():
        if isinstance(options, dict):
            added = _ADDED_TO_GROUP.get(group, {}) | _ADDED_TO_TARGET.get(_ours(options), {})
            new[group] = added | options
    if _ours(config.get("mode")) and config["mode"].get("update_in_forward") is False:
        new["mode"]["update_in_forward"] = "auto"  # today's default, which gives the same results
    if config.get("dataset", {}).get("name") == "custom":
        new["dataset"].setdefault("ignore_label", None)
    return new


def _ours(options: Any) -> str:
    """The `_target_` without the package's name, or "" if it is not ours."""
    target = str(options.get("_target_")) if isinstance(options, dict) else ""
    return target.removeprefix("fa_runner.") if target.startswith("fa_runner.") else ""


def _kind(config: Record, group: str) -> str:
    return _ours(config.get(group)).rpartition(".")[2]


def _unrecorded_code(config: Record) -> dict[str, str]:
    """Digests for a run that recorded none. They match no real code, so it gets its own rows."""
    libraries = ("fa_runner.", "torch.", "torchvision.")
    targets = {g: v.get("_target_") for g, v in config.items() if isinstance(v, dict)}
    return {g: "unknown" for g, name in targets.items() if name and not name.startswith(libraries)}


def _without_effect(config: Record) -> list[str]:
    def ignored(rule: str) -> set[str]:
        if rule.lower() in ("bp", "shallow"):
            return {*_FOR_TAPS, *_FOR_FEEDBACK}
        return set(_FOR_TAPS) if rule.lower() in map(str.lower, _LAYERWISE) else set()

    rules = [_kind(config, "mode"), *(config.get("mode", {}).get("layers") or {}).values()]
    keys = [f"mode.{key}" for key in set.intersection(*(ignored(str(rule)) for rule in rules))]
    if _kind(config, "dataset") in _WITH_OWN_TEST_SET:
        keys.append("dataset.test_fraction")
    return sorted(keys)


def _was_corrected(result: Record, folder: Path, is_first_commit: bool) -> bool:
    """Whether version 0.2.0 computes something else for this config, or may do so."""
    config = result["config"]
    code = result["code"]
    mode = _kind(config, "mode")
    data = _kind(config, "dataset")
    others = map(str, (config.get("mode", {}).get("layers") or {}).values())
    rules = {rule.lower() for rule in (mode, *others)}

    def has_rule(names: set[str]) -> bool:
        return not rules.isdisjoint(map(str.lower, names))

    kfac = _kind(config, "preconditioner")
    task = result.get("task", {}).get("name")
    is_unfinished = result["status"] != "finished"  # so its result may not say all
    may_be_amounts = task == "regression" or task is None
    reads_loss = kfac or not rules <= set(map(str.lower, _TAKING_ANY_LOSS))
    squashes = config.get("model", {}).get("output_activation", "identity") != "identity"
    scales = config.get("dataset", {}).get("standardize")
    has_own_val = "val_fraction" in result["no_effect"]
    was_recorded = result.get("stacked", config["stack"]) > 1 or config.get("compile")
    faults = [
        # The loss was assumed, and not read.
        isinstance(config.get("loss"), dict) and reads_loss,
        config["label_smoothing"] and has_rule({"F3"}),
        squashes and has_rule(_WITH_HEADS),
        kfac and (task == "positions" or data == "text" or not (task or data in _SPLIT_AS_BEFORE)),
        # A user's Python was frozen in a recording, or its noise was repeated.
        was_recorded and not code.keys().isdisjoint({"model", "mode", "loss"}),
        "mode" in code and _may_own_its_pass(folder),
        # bf16 turned on TF32, and stacks had other dropout masks.
        result.get("device", "").startswith("cuda")
        and (config.get("precision") != "fp32" or was_recorded),
        # Validation was drawn for each seed, and scaling saw it.
        data not in _SPLIT_AS_BEFORE and config.get("val_fraction") and not has_own_val,
        data not in _SPLIT_AS_BEFORE and may_be_amounts and scales,
        data == "csv" and may_be_amounts and (squashes or config.get("loss") == "bce"),
        # The earlier run's split was not kept.
        config["init_from"] and is_unfinished,
        any("starts from" in text for text in result.get("warnings", ())),
        # Taps after functions, and K-FAC's blocks for them, came with the second commit.
        is_first_commit and config.get("model", {}).get("name") == "torchvision",
    ]
    return any(faults)


def _may_own_its_pass(folder: Path) -> bool:
    """Whether a user's rule may be a `PassRule`, judged from its checkpoint without torch."""
    try:
        with (folder / CHECKPOINT).open("rb") as file:
            return b"noise at " in file.read(2**22)  # the names come before the tensors
    except OSError:
        return True


def _own_prediction(checkpoint: Record) -> Record:
    """It was not recorded whether a user's rule has one, nor its state in the best epoch."""
    state = checkpoint["rule"]
    progress = checkpoint["progress"]
    if _ours(checkpoint["config"]["mode"]) or not any(k.startswith("noise at ") for k in state):
        return {"own_prediction": False, "best_rule": None}
    learns = any(key.startswith(("head at ", "rule ")) for key in state)
    is_lost = learns and progress["best"].get("epoch") != progress["epoch"]
    return {"own_prediction": None, "best_rule": None if is_lost else state}
