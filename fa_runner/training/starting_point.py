"""Starting from an earlier run's weights, with the inputs prepared as they were for that run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fa_runner import results
from fa_runner.added_keys import ADDED_KEYS
from fa_runner.config.origin import digest_of
from fa_runner.config.settings import Settings
from fa_runner.data.splits import Data
from fa_runner.data.transforms import Scaling
from fa_runner.errors import SetupError, listing
from fa_runner.training.checkpoints import read_checkpoint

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

    def prepared(self, data: Data) -> Data:
        """Bytes and floats are in different units, so one's scaling cannot serve the other."""
        old = self.checkpoint
        alike = old.get("stored_as", data.stored_as) == data.stored_as
        if alike and len(old["input_factor"]) == len(data.scaling.factor):
            return data.scaled_by(Scaling.from_checkpoint(old))
        return data

    def load_into(self, model: nn.Module, settings: Settings, data: Data) -> list[str]:
        """Returns notes for the user."""
        old, fresh = self.checkpoint, model.state_dict()
        self._require_same_settings(settings, data)
        weights, notes = old["best_model"], []
        other_outputs = (old["classes"], old["outputs"]) != (data.classes, data.outputs)
        rescaled = self.prepared(data) is data
        if settings.epochs == 0 and (other_outputs or rescaled):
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
        if resized:
            notes.append(f"The outputs are new, so {listing(resized)} start afresh.")
        elif other_outputs:
            notes.append("The classes are new, and start from the weights of the old ones.")
        if rescaled:
            notes.append("The inputs are stored unlike that run's, so they are scaled anew.")
        if settings.epochs == 0:
            notes.append("Nothing is trained, so the rule, rate and optimizer are that run's.")
        return ["Starting from epoch {epoch} of a run under {mode}.".format(**self.origin), *notes]

    @property
    def origin(self) -> dict[str, Any]:
        old = self.checkpoint
        if old["config"]["epochs"] == 0 and old.get("origin"):  # it only passed the weights on
            return old["origin"]
        return {
            "mode": old["config"]["mode"]["name"],
            "epoch": old["progress"]["best"].get("epoch"),
        }

    def _require_same_settings(self, settings: Settings, data: Data) -> None:
        """Another activation would take the weights without complaint."""
        old, new = (results.flatten(c) for c in (self.checkpoint["config"], settings.plain))
        old.setdefault("dataset.whiten_patches", 0)
        keys = ["dataset.standardize", "dataset.whiten_patches"]
        keys += ["mode.name"] * (settings.epochs == 0)
        if (
            old["model._target_"] != new["model._target_"]
            and old["model.name"] != new["model.name"]
        ):
            raise SetupError(f"init_from was trained with model={old['model.name']}. Add that.")
        ours, outputs = new["model._target_"].startswith("fa_runner."), self.checkpoint["outputs"]
        free = {"name", "_target_", *(_FREE_OPTIONS if ours else ["dropout"])}
        if outputs != data.outputs:
            counts = (k for k in new if (old.get(k), new[k]) == (outputs, data.outputs))
            free |= {"spec"} if ours else {key.removeprefix("model.") for key in counts}
        options = new if ours else old | new
        keys += [key for key in options if key.startswith("model.") and key[6:] not in free]
        old = ADDED_KEYS | old if ours else old
        if added := [key for key in keys if key not in old and new[key] is not None]:
            raise SetupError(f"init_from was trained without {listing(added)}. Leave that out.")
        needed = [
            f"{'+' * (key not in new)}{key.removesuffix('.name')}={old[key]}".replace(" ", "")
            for key in keys
            if old.get(key) != new.get(key)
        ]
        if needed:
            raise SetupError(f"init_from was trained with {' '.join(needed)}. Add that.")


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else ()
