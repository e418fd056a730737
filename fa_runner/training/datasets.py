"""Loading the data that a config names, once for a whole sweep."""

import contextlib
import functools
import json
from typing import Any

from fa_runner.config import instantiate
from fa_runner.config.settings import Settings
from fa_runner.data.samples import Holdout, Source
from fa_runner.data.splits import Data
from fa_runner.data.torch_data import from_torch
from fa_runner.data.transforms import Augmentation
from fa_runner.errors import SetupError
from fa_runner.streams import seed_global_streams
from fa_runner.training.budget import host_limit
from fa_runner.training.starting_point import StartingPoint

_PREPARING = ("standardize", "test_fraction", "whiten_patches")
_READING = ("task", "workers", "ignore_label")  # a user's own loader need not take these


def load_data(settings: Settings) -> Data:
    spec = {
        key: value
        for key, value in settings.plain["dataset"].items()
        if key not in ("flip", "crop")
    }
    return _load(
        json.dumps([spec, _context(settings, spec), _model_reads(settings)]), settings.data_dir
    )


def augmentation(settings: Settings, data: Data) -> Augmentation:
    chosen = Augmentation(settings.dataset.flip, settings.dataset.crop)
    if chosen and (len(data.input_shape) != 3 or chosen.crop >= min(data.input_shape[1:])):
        raise SetupError(
            "dataset.flip and dataset.crop need images larger than the crop, not inputs of shape "
            f"{data.input_shape}."
        )
    return chosen


def _context(settings: Settings, spec: dict[str, Any]) -> dict[str, Any]:
    """What one of our loaders asks for, from outside the data set's own options."""
    if not str(spec.get("_target_")).startswith("fa_runner."):
        return {}
    context = instantiate.accepted(
        instantiate.locate("dataset", spec),
        max_bytes=host_limit(settings),
        standardize=settings.dataset.standardize,
        holdout=(settings.dataset.test_fraction, settings.val_fraction),
        fitted=None,
    )
    if clashing := sorted(context.keys() & spec.keys() - {"standardize"}):
        raise SetupError(f"This data set has no option dataset.{clashing[0]}.")
    if "fitted" in context and (start := StartingPoint.of(settings)):
        context["fitted"] = start.checkpoint.get("encoding")
    return context


def _model_reads(settings: Settings) -> list[str]:
    """The layouts in which whole numbers for each position are classes, under this model."""
    spec = settings.plain["model"]
    if spec.get("_target_") == "fa_runner.models.lstm":
        return ["tokens"]  # the first release gave it steps with such targets as a regression
    with contextlib.suppress(Exception):  # building the model will say what is wrong with it
        if instantiate.accepted(instantiate.locate("model", spec), per_position=True):
            return ["tokens", "sequence"]
    return []


@functools.lru_cache(maxsize=3)
def _load(arguments: str, data_dir: str) -> Data:
    spec, context, model_reads = json.loads(arguments)
    preparation = {key: spec.pop(key) for key in _PREPARING if key in spec}
    if "holdout" in context:
        context["holdout"] = Holdout(*context["holdout"])
    seed_global_streams(0, "dataset")
    reading = {key: spec[key] for key in _READING if key in spec}
    if spec.get("_target_"):
        loader = instantiate.locate("dataset", spec)
        taken = instantiate.accepted(loader, data_dir=data_dir, model_reads=model_reads, **reading)
        options = instantiate.options_of(spec, *reading) | context
        built = instantiate.call("dataset", loader, **(taken | options))
        if isinstance(built, Source) and (unused := [key for key in reading if key not in taken]):
            raise SetupError(f"This data set has no option dataset.{unused[0]}.")
    else:
        built = instantiate.options_of(spec, *reading)
    if not isinstance(built, Source):
        origin = spec.get("_target_") or f"dataset={spec['name']}"
        built = from_torch(built, origin, model_reads=model_reads, **reading)
    return Data(built, **preparation)
