"""Loading the data that a config names, once for a whole sweep."""

import contextlib
import functools
import json
import weakref
from typing import Any

from fa_runner.config import instantiate
from fa_runner.config.settings import checked
from fa_runner.data.holdout import AUTOMATIC, INDEPENDENT, Holdout
from fa_runner.data.images.processor import Processor
from fa_runner.data.source import Source
from fa_runner.data.splits import Data
from fa_runner.data.tokens import Reader, with_vocabulary
from fa_runner.data.torch_data import from_torch
from fa_runner.data.transforms import Augmentation
from fa_runner.errors import SetupError
from fa_runner.models.published import Published, look_up
from fa_runner.models.published.from_transformers import token_needs
from fa_runner.planning.assignment import BUILT_IN, default_inner
from fa_runner.ranks import world_size
from fa_runner.schema import Settings
from fa_runner.streams import seed_global_streams
from fa_runner.training.setup import lineage
from fa_runner.training.setup.init_from import StartingPoint
from fa_runner.training.setup.memory import host_limit
from fa_runner.training.tasks import LARGE_VOCABULARY

_READING = ("task", "workers", "ignore_label")  # a user's own loader need not take these
# Finding what a starting point was trained on takes a while, and a sweep needs it for each job.
_unseen: "weakref.WeakKeyDictionary[Data, tuple[object, Data]]" = weakref.WeakKeyDictionary()


def load_data(settings: Settings) -> Data:
    """No held-out sample is one that `init_from`, or an adapter of ours, was trained on."""
    options = settings.dataset
    published = look_up(settings.plain["model"])
    holdout = {"test": options.test_fraction, "val": settings.val_fraction, "group": options.group}
    start = StartingPoint.of(settings)
    adapter = published.adapter if published else None
    if not start and adapter and adapter.record:
        data = _loaded_after(adapter.record, None, settings, holdout, published)
        return lineage.unseen(data, lineage.of_adapter(adapter, data, settings), settings)
    if not start:
        return _loaded(settings, holdout, None, published)
    data = _loaded_after(start.checkpoint, start, settings, holdout, published)
    key = settings.init_digest, options.group, data.split_seed(settings.seed)
    if data not in _unseen or _unseen[data][0] != key:
        traces = lineage.learned_by(start.checkpoint, settings, _training_data_of)
        _unseen[data] = key, lineage.unseen(data, traces, settings)
    return _unseen[data][1]


def forget_data() -> None:
    _load.cache_clear()


def data_of_run(settings: Settings, checkpoint: dict[str, Any]) -> Data:
    """A finished run's own splits, if no copy or group lies on both sides of one."""
    holdout = checkpoint["holdout"]
    data = _reloaded(settings, checkpoint, holdout)
    if data.fingerprint != checkpoint["fingerprint"]:
        raise SetupError(
            "The data has changed since the run. "
            "Restore it, or repeat the run's command to train on the new data."
        )
    if holdout["group"] == INDEPENDENT != settings.dataset.group:  # as when it only evaluated
        _require_apart(data, settings, checkpoint)
    traces = lineage.inherited_by(checkpoint, settings, _training_data_of)
    data = lineage.unseen(data, traces, settings)
    lineage.doubts_about(data, settings)
    if data.split_digest != checkpoint["split"]:
        raise SetupError(
            "The run was scored on samples or passages that its weights were trained on, or its "
            "groups have changed. Repeat its command."
        )
    return data


def _require_apart(data: Data, settings: Settings, checkpoint: dict[str, Any]) -> None:
    with contextlib.suppress(SetupError):
        grouped = checkpoint["holdout"] | {"group": settings.dataset.group}
        if _reloaded(settings, checkpoint, grouped).split_digest == data.split_digest:
            return
    raise SetupError("The run's training part has copies or groups of its held-out samples.")


def _training_data_of(settings: Settings, checkpoint: dict[str, Any]) -> Data:
    """A running text trains on the same part whatever it repeats, and is not refused for that."""
    is_text = checkpoint["config"]["dataset"].get("_target_") == "fa_runner.data.text"
    holdout = checkpoint["holdout"] | ({"group": INDEPENDENT} if is_text else {})
    return _reloaded(settings, checkpoint, holdout)


def _reloaded(settings: Settings, checkpoint: dict[str, Any], holdout: dict[str, Any]) -> Data:
    published = Published.of_checkpoint(checkpoint)
    return _loaded(settings, holdout, StartingPoint(checkpoint), published)


def _loaded_after(
    old: dict[str, Any],
    start: StartingPoint | None,
    settings: Settings,
    holdout: dict[str, Any],
    published: Published | None,
) -> Data:
    """The data that the `old` run had is split as it was then. Other data keeps its groups."""
    asked = holdout["group"]
    earlier = old["holdout"]
    is_new_group = asked not in (AUTOMATIC, INDEPENDENT) or earlier["group"] == INDEPENDENT
    earlier = earlier | ({"group": asked} if is_new_group else {})
    has_groups = False
    with contextlib.suppress(SetupError):  # its split need not suit other data
        data = _loaded(settings, earlier, start, published)
        if data.fingerprint == old["fingerprint"]:
            return data
        has_groups = data.has_groups
    if asked == AUTOMATIC and has_groups:
        holdout = holdout | {"group": earlier["group"]}
    elif asked == AUTOMATIC and settings.only_rescores:  # nothing is learned from any copy
        holdout = holdout | {"group": INDEPENDENT}
    return _loaded(settings, holdout, start, published)


def _loaded(
    settings: Settings,
    holdout: dict[str, Any],
    start: StartingPoint | None,
    published: Published | None,
) -> Data:
    general = ("flip", "crop", "standardize", "test_fraction", "whiten_patches", "group")
    spec = {key: value for key, value in settings.plain["dataset"].items() if key not in general}
    from_model = _brought_by(published, spec, settings, start) if published else {}
    # BCE, and a squashed output, need the targets in their own range.
    squashed = settings.plain["model"].get("output_activation", "identity") != "identity"
    standardize = settings.dataset.standardize
    context = {
        "standardize": "inputs"
        if standardize and (squashed or settings.loss == "bce")
        else standardize,
        "holdout": holdout | {"subset": settings.subset},
        "max_bytes": host_limit(settings),
        "fitted": start.checkpoint["encoding"] if start else None,
        "model_reads": _model_reads(settings),
    }
    arguments = json.dumps([spec, context, from_model])
    data = _load(arguments, settings.data_dir, settings.dataset.whiten_patches)
    most = from_model.get("reader", {}).get("most_tokens") if data.vocabulary else None
    if most and data.input_shape[0] > most:
        raise SetupError(
            f"The model reads at most {most} tokens, and the samples have {data.input_shape[0]}. "
            "Shorten them, as dataset.context does for a text."
        )
    return data


def _brought_by(
    published: Published, spec: dict[str, Any], settings: Settings, start: StartingPoint | None
) -> dict[str, Any]:
    """Puts the model's tokenizer into the data's `spec`, and gives what else the model needs."""
    blueprint = published.blueprint
    brought = _for_images(blueprint, spec.pop("image_size", None), settings, start)
    if blueprint.get("vocabulary"):
        if "tokenizer" in spec:
            spec["tokenizer"] = spec["tokenizer"] or published.tokenizer
        brought["vocabulary"] = blueprint["vocabulary"]
        needs = token_needs(published, settings.plain["model"])
        brought["reader"] = needs | {"is_pretrained": bool(published.weights)}
    return brought


def _for_images(
    blueprint: dict[str, Any], side: int | None, settings: Settings, start: StartingPoint | None
) -> dict[str, Any]:
    """A processor's definition, or else the size to stretch to. An earlier run's are kept."""
    described = blueprint.get("processor")
    size = None
    if start:
        described = json.loads(start.checkpoint["encoding"].get("processor", "null"))
        size = start.checkpoint["input_size"]
        side = side or (described or {}).get("side")
    if described and settings.dataset.standardize:
        return {"processor": Processor.of(described, side).definition}
    if described:
        size = Processor.of(described, None).shape[1:]
    return {"image_size": (side, side) if side else size}


def settled(settings: Settings, data: Data) -> Settings:
    """With the open choices made, such as `auto` for `mode.inner`, so a config says what runs."""
    if settings.is_pipeline:
        settings = _with_parts(settings)
    if "auto" not in (settings.mode.error_at, settings.mode.inner):
        return settings
    spec = settings.plain["mode"]
    rule: Any = instantiate.locate("mode", spec)
    is_large = data.task == "positions" and data.outputs >= LARGE_VOCABULARY
    can = "error_at" not in getattr(rule, "ignores", ["error_at"]) and not rule.needs_targets
    others = (BUILT_IN.get(str(name).lower()) for name in (settings.mode.layers or {}).values())
    has_taps = any(getattr(each, "tapped", False) for each in (rule, *others))
    choices = {
        "error_at": "features" if is_large and can else "output",
        "inner": default_inner(rule, has_taps and bool(settings.mode.parts)),
    }
    decided = {key: choice for key, choice in choices.items() if spec.get(key) == "auto"}
    return checked(settings.plain | {"mode": spec | decided})


def _with_parts(settings: Settings) -> Settings:
    """A pipeline has a part for each rank, and backprop two micro-batches for each part."""
    parts = settings.mode.parts or world_size()
    if parts < 2:
        raise SetupError(
            "parallel=pipeline needs several ranks. Start it with torchrun --nproc-per-node=2 -m "
            "fa_runner, or set mode.parts to run all parts in this process."
        )
    if parts < world_size():
        raise SetupError(
            f"Each of the {world_size()} ranks needs a part, and mode.parts is {parts}. Leave it "
            "out, or use fewer ranks."
        )
    config = settings.plain | {"mode": settings.plain["mode"] | {"parts": parts}}
    if getattr(instantiate.locate("mode", config["mode"]), "uses_transposed_weights", False):
        config["micro_batches"] = settings.micro_batches or 2 * parts
    return checked(config)


def build_augmentation(settings: Settings, data: Data) -> Augmentation:
    chosen = Augmentation(settings.dataset.flip, settings.dataset.crop)
    # They act before the scaling, which may resize.
    shape = data.encoding["stored_shape"] if data.scaling.size else data.input_shape
    if chosen and (len(shape) != 3 or chosen.crop >= min(shape[1:])):
        raise SetupError(
            "dataset.flip and dataset.crop need images larger than the crop, not inputs of shape "
            f"{shape}."
        )
    return chosen


def _model_reads(settings: Settings) -> list[str]:
    """The layouts in which whole numbers for each position are classes, under this model."""
    spec = settings.plain["model"]
    with contextlib.suppress(Exception):  # building the model will say what is wrong with it
        if instantiate.accepted(instantiate.locate("model", spec), per_position=True):
            return ["tokens", "sequence"]
    return []


@functools.lru_cache(maxsize=3)
def _load(arguments: str, data_dir: str, whiten_patches: int) -> Data:
    spec, context, from_model = json.loads(arguments)
    image_size = from_model.get("image_size")
    processor = Processor(from_model["processor"]) if "processor" in from_model else None
    reader = Reader(**from_model.get("reader", {}))
    context |= {"processor": processor, "reader": reader}
    context["model_vocabulary"] = from_model.get("vocabulary")
    context["holdout"] = holdout = Holdout(**context["holdout"])
    seed_global_streams(0, "dataset")
    reading = {key: spec[key] for key in _READING if key in spec}
    built: Any = instantiate.options_of(spec, *reading)
    if target := spec.get("_target_"):
        loader = instantiate.locate("dataset", spec)
        ours = instantiate.accepted(loader, **context) if target.startswith("fa_runner.") else {}
        if clashing := sorted(ours.keys() & spec.keys()):
            raise SetupError(f"This data set has no option dataset.{clashing[0]}.")
        sides = processor.shape[1:] if processor and "processor" not in ours else image_size
        size = {"image_size": sides[0]} if sides else {}
        taken = instantiate.accepted(loader, data_dir=data_dir, **reading, **size)
        built = instantiate.call("dataset", loader, **(taken | built | ours))
        if isinstance(built, Source) and (unused := [key for key in reading if key not in taken]):
            raise SetupError(f"This data set has no option dataset.{unused[0]}.")
    if not isinstance(built, Source):
        title = target or f"dataset={spec['name']}"
        built = from_torch(built, title, holdout, model_reads=context["model_reads"], **reading)
    if built.vocabulary and context["model_vocabulary"]:
        built = with_vocabulary(built, max(built.vocabulary, context["model_vocabulary"]))
    return Data(
        built,
        holdout,
        standardize=context["standardize"],
        whiten_patches=whiten_patches,
        image_size=image_size,
        processor=processor,
        pads_first=reader.answers_last and not spec.get("prompt"),
    )
