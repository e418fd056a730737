"""How a published model is fitted to a run's data, as far as is known before it is built."""

from dataclasses import dataclass
from typing import Any

from fa_runner.data.splits import Data
from fa_runner.models.published import Published
from fa_runner.models.published.heads import rows_by_name
from fa_runner.schema import Settings
from fa_runner.training.setup.init_from import StartingPoint


@dataclass(frozen=True)
class Adaptation:
    published: Published
    settings: Settings
    data: Data
    start: StartingPoint | None

    def digest(self) -> str:
        """Of the weights that a run starts from, and of what they are given besides the data."""
        return self.published.digest(**self._of_tokens(), **self._of_output())

    @property
    def keeps_output(self) -> bool:
        """Whether the output layer is not a new one."""
        if self.data.predicts_tokens or "prompt" in self.data.encoding:
            return True
        if self.start:
            return self.start.output_rows(self.settings, self.data) is not None
        data = self.data
        adapter = self.published.adapter
        if adapter and adapter.classes is not None:
            return adapter.output_rows(data.classes, data.outputs, data.fingerprint) is not None
        return rows_by_name(self.published.classes, data.classes) is not None

    def _of_tokens(self) -> dict[str, Any]:
        data = self.data
        found: dict[str, Any] = {}
        options = data.encoding.get("tokenizer_options", {})
        if options.get("start") and data.is_running_text:
            found["start"] = options["start"]
        if options.get("segments"):
            found["segments"] = options["segments"]
        known = self.published.blueprint.get("vocabulary")
        if self.published.weights and known and (data.vocabulary or 0) > known:
            found["tokens"] = data.vocabulary
        if data.vocabulary and not data.predicts_tokens and self._pads_with_one_of_several_ends():
            found["padding_token"] = "first end"
        return found

    def _pads_with_one_of_several_ends(self) -> bool:
        config = self.published.blueprint.get("config", {}) | self.settings.plain["model"]
        return config.get("pad_token_id") is None and isinstance(config.get("eos_token_id"), list)

    def _of_output(self) -> dict[str, Any]:
        """Empty if the output layer is as the files have it, or cannot be theirs by its size."""
        data = self.data
        found: dict[str, Any] = {}
        in_order = list(range(data.outputs))
        rows = rows_by_name(self.published.classes, data.classes)
        if rows != (in_order if len(self.published.classes) == data.outputs else None):
            found["output_rows"] = rows
        if self.start and not data.predicts_tokens:
            rows = self.start.output_rows(self.settings, data)
            if rows != in_order or self.start.checkpoint["outputs"] != data.outputs:
                found["rows_of_init_from"] = rows
        return found
