"""Loading the data that a config names, once for a whole sweep."""

import functools
import json

from fa_runner.config import instantiate
from fa_runner.config.settings import Settings
from fa_runner.data.samples import Source
from fa_runner.data.splits import Data
from fa_runner.data.torch_data import from_torch
from fa_runner.data.transforms import Augmentation
from fa_runner.errors import SetupError
from fa_runner.streams import seed_global_streams


def load_data(settings: Settings) -> Data:
    spec = {
        key: value
        for key, value in settings.plain["dataset"].items()
        if key not in ("flip", "crop")
    }
    return _load(json.dumps(spec), settings.data_dir)


def augmentation(settings: Settings, data: Data) -> Augmentation:
    chosen = Augmentation(settings.dataset.flip, settings.dataset.crop)
    if chosen and (len(data.input_shape) != 3 or chosen.crop >= min(data.input_shape[1:])):
        raise SetupError(
            "dataset.flip and dataset.crop need images larger than the crop, not inputs of shape "
            f"{data.input_shape}."
        )
    return chosen


@functools.lru_cache(maxsize=3)
def _load(spec_json: str, data_dir: str) -> Data:
    spec = json.loads(spec_json)
    standardize, test_fraction = spec.pop("standardize"), spec.pop("test_fraction")
    seed_global_streams(0, "dataset")
    reading = {key: spec[key] for key in ("task", "workers") if key in spec}
    if spec.get("_target_"):
        loader = instantiate.locate("dataset", spec)
        options = instantiate.options_of(spec, *reading)
        options = instantiate.accepted(loader, data_dir=data_dir, **reading) | options
        built = instantiate.call("dataset", loader, **options)
    else:
        built = instantiate.options_of(spec, *reading)
    if not isinstance(built, Source):
        built = from_torch(built, spec.get("_target_") or f"dataset={spec['name']}", **reading)
    return Data(built, standardize=standardize, test_fraction=test_fraction)
