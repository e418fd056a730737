"""Starting from an earlier run's weights, with the data scaled and split as they were for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fa_runner.config.resolve import digest_of
from fa_runner.data.prompts import Prompt
from fa_runner.data.splits import Data
from fa_runner.data.transforms import Scaling
from fa_runner.errors import SetupError, listing
from fa_runner.hooks.attached import AttachedRule
from fa_runner.models.published import heads, lora
from fa_runner.schema import Settings
from fa_runner.store.checkpoints import read_checkpoint
from fa_runner.store.format import flatten

# They change how a model starts or trains, and not what its weights compute.
_FREE_OPTIONS = {"dropout", "input_dropout", "freeze_conv", "init", "zero_init", "zero_output"}


@dataclass(frozen=True)
class StartingPoint:
    checkpoint: dict[str, Any]

    @classmethod
    def of(cls, settings: Settings) -> "StartingPoint | None":
        if settings.init_from is None:
            return None
        folder = Path(settings.init_from)
        checkpoint = read_checkpoint(folder)
        if digest_of(folder) != settings.init_digest:
            raise SetupError(f"init_from={folder} has changed since this command was started.")
        return cls(checkpoint)

    def prepared(self, data: Data, settings: Settings) -> tuple[Data, list[str]]:
        """With that run's scales; and notes."""
        old = self.checkpoint
        notes = []
        scaling = Scaling.from_checkpoint(old) if self._has_inputs_of(data) else None
        if "processor" in data.encoding:  # it is that run's, and suits images however stored
            scaling = replace(data.scaling, whitening=old["input_whitening"])
        targets = old["encoding"].get("targets") if self._has_amounts_of(data, settings) else None
        data = data.scaled_by(scaling, targets)
        asked = settings.dataset.test_fraction, settings.val_fraction
        if asked != (data.holdout.test, data.holdout.val):
            notes.append(
                "The data is split as for that run, with "
                f"dataset.test_fraction={data.holdout.test} and val_fraction={data.holdout.val}."
            )
        return data, notes

    def _has_amounts_of(self, data: Data, settings: Settings) -> bool:
        """Whether the targets of a regression are that run's. True where neither is one."""
        then = self.checkpoint["encoding"].get("targets", [])
        now = data.encoding.get("targets", [])
        pairs = [(a["name"], b["name"]) for a, b in zip(then, now, strict=False)]
        renamed = any(a and b and a.casefold() != b.casefold() for a, b in pairs)
        return len(then) == len(now) and (settings.only_rescores or not renamed)

    def _has_inputs_of(self, data: Data) -> bool:
        """Whether that run's scaling suits this data. Bytes and floats differ in units."""
        old = self.checkpoint
        if old["encoding"].get("processor") != data.encoding.get("processor"):
            return False
        alike = (
            old["stored_as"] in (None, data.stored_as) and old["input_size"] == data.scaling.size
        )
        channels = len(data.scaling.factor)
        is_made_colour = channels == 1 and old["input_shape"][0] == 3 and bool(data.scaling.size)
        return alike and (len(old["input_factor"]) == channels or is_made_colour)

    def load_into(self, model: nn.Module, settings: Settings, data: Data) -> list[str]:
        """Returns notes for the user."""
        old = self.checkpoint
        fresh = model.state_dict()
        self._require_same_settings(settings, data)
        weights = old["best_model"]
        if old.get("adapters"):  # which are put in afterwards
            weights = lora.without_adapters(weights)
        notes = []
        other_outputs = (old["classes"], old["outputs"]) != (data.classes, data.outputs)
        rescaled = not (self._has_inputs_of(data) or "processor" in data.encoding)
        if settings.only_rescores and (other_outputs or rescaled):
            raise SetupError(
                "epochs=0 needs inputs stored as those of init_from were, and the same outputs: "
                f"{listing(old['classes'] or [str(old['outputs'])], most=12)}."
            )
        misfits = [k for k in weights if k not in fresh or _shape(weights[k]) != _shape(fresh[k])]
        misfits += [key for key in fresh if key not in weights]
        resized = [
            key
            for key in misfits
            if _shape(weights.get(key))[:1] == (old["outputs"],)
            and _shape(fresh.get(key)) == (data.outputs, *_shape(weights[key])[1:])
        ]
        if len(resized) < len(misfits):
            raise SetupError(
                f"The weights of init_from do not fit this model: {listing(misfits)}. They are "
                f"for inputs of the shape {tuple(old['input_shape'])}, from "
                f"dataset={old['config']['dataset']['name']}; here it is {data.input_shape}."
            )
        model.load_state_dict({**weights, **{key: fresh[key] for key in resized}})
        if old["blueprint"] and not data.predicts_tokens:
            notes += self._fit_output(model, settings, data)
        elif resized:
            notes.append(f"The outputs are new, so {listing(resized)} start afresh.")
        elif other_outputs:
            notes.append("The classes are new, and start from the weights of the old ones.")
        if rescaled:
            notes.append("The inputs are stored unlike that run's, so they are scaled anew.")
        if settings.only_rescores:
            notes.append("Nothing is trained, so the rule, rate and optimizer are that run's.")
        return ["Starting from epoch {epoch} of a run under {mode}.".format(**self.origin), *notes]

    def output_rows(self, settings: Settings, data: Data) -> list[int] | None:
        """For each output, its row in that run's output layer. None unless it has them all."""
        old = self.checkpoint
        if "prompt" in old["encoding"] or "prompt" in data.encoding:
            return self._rows_of_words(data)
        if (old["classes"], old["outputs"]) != (data.classes, data.outputs):
            return heads.rows_by_name(old["classes"] or (), data.classes)
        return list(range(data.outputs)) if self._has_amounts_of(data, settings) else None

    def _rows_of_words(self, data: Data) -> list[int]:
        """Under a prompt, a row belongs to its word. That run has kept those of its own alone."""
        then = Prompt.from_encoding(self.checkpoint["encoding"])
        now = Prompt.from_encoding(data.encoding)
        if not then:
            raise SetupError("init_from was trained without dataset.prompt. Leave that out.")
        if not now or not set(now.tokens) <= set(then.tokens):
            raise SetupError(
                f"init_from was trained with the prompt {then.template!r}, and its output layer "
                f"has only the words {listing(then.words)}. Use a dataset.prompt in which these "
                "are the same tokens, and take dataset.label_words from them."
            )
        return [then.tokens.index(token) for token in now.tokens]

    def _fit_output(self, model: nn.Module, settings: Settings, data: Data) -> list[str]:
        """A published model's output layer keeps its outputs by their names here too."""
        old = self.checkpoint
        rows = self.output_rows(settings, data)
        if rows is None:
            heads.reset_output(model)
            return ["The outputs are new, so the output layer starts afresh."]
        heads.copy_output(model, old["best_model"], rows)
        if old["classes"] == data.classes:
            return []
        return ["The output layer keeps its rows for these classes."]

    @property
    def origin(self) -> dict[str, Any]:
        old = self.checkpoint
        if old["config"]["epochs"] == 0 and old["origin"]:  # it only passed the weights on
            return old["origin"]
        return {
            "mode": old["config"]["mode"]["name"],
            "epoch": old["progress"]["best"].get("epoch"),
        }

    def _require_same_settings(self, settings: Settings, data: Data) -> None:
        """Refuses other options for the model, since the weights fit any activation."""
        old, new = (flatten(c) for c in (self.checkpoint["config"], settings.plain))
        scaled = [bool(config["dataset.standardize"]) for config in (old, new)]
        keys = ["dataset.whiten_patches"]
        if scaled[0] != scaled[1]:
            keys.append("dataset.standardize")
        if "dataset.tokenizer" in old and "dataset.tokenizer" in new:
            keys.append("dataset.tokenizer")
        if settings.only_rescores:
            keys.append("mode.name")
        if (
            old["model._target_"] != new["model._target_"]
            and old["model.name"] != new["model.name"]
        ):
            raise SetupError(f"init_from was trained with model={old['model.name']}. Add that.")
        ours = new["model._target_"].startswith("fa_runner.")
        outputs = self.checkpoint["outputs"]
        free = {"name", "_target_", *(_FREE_OPTIONS if ours else ["dropout"])}
        if ours and not settings.only_rescores:
            free |= set(lora.KEYS)
        if outputs != data.outputs:
            counts = (k for k in new if (old.get(k), new[k]) == (outputs, data.outputs))
            free |= {"spec"} if ours else {key.removeprefix("model.") for key in counts}
        options = new if ours else old | new
        keys += [key for key in options if key.startswith("model.") and key[6:] not in free]
        if added := [key for key in keys if key not in old and new[key] is not None]:
            raise SetupError(f"init_from was trained without {listing(added)}. Leave that out.")
        needed = [
            f"{'+' * (key not in new)}{key.removesuffix('.name')}={old[key]}".replace(" ", "")
            for key in keys
            if old.get(key) != new.get(key) and not _has_moved(old.get(key), new.get(key))
        ]
        if needed:
            raise SetupError(f"init_from was trained with {' '.join(needed)}. Add that.")


def _has_moved(old: Any, new: Any) -> bool:
    """Whether these are two places of one file or folder."""
    if not (isinstance(old, str) and isinstance(new, str) and Path(old).is_absolute()):
        return False
    return Path(old).name == Path(new).name and not Path(old).exists()


def load_scored_state(rule: AttachedRule, checkpoint: Mapping[str, Any]) -> None:
    """For a rule with a prediction of its own: its state in the epoch that the result reports."""
    if checkpoint["best_rule"] is None:
        raise SetupError(
            f"{rule.name} predicts with what it has learned, and the checkpoint holds that only "
            "for the last epoch, not for the best. Repeat the run's command."
        )
    rule.load_state_dict(checkpoint["best_rule"])


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else ()
