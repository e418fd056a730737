"""`model=timm`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fa_runner.errors import SetupError, suggestion
from fa_runner.hub import library
from fa_runner.models.published import heads
from fa_runner.models.published.files import Published, config_of, weights_of
from fa_runner.models.sequential import Shape, image_shape

_FOR_LOADING = (
    *("input_size", "fixed_input_size", "num_classes"),
    *("first_conv", "classifier", "label_offset"),
)


def look_up(arch: str, pretrained: bool) -> Published:
    models = library("timm", "timm")
    name = arch.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" not in name and not Path(name).is_dir():
        architecture = name.partition(".")[0]
        if not models.is_model(name):
            hint = suggestion(architecture, models.list_models())
            raise SetupError(f"timm has no model.arch={name}. {hint}")
        if not pretrained:
            return Published({"architecture": architecture})
        known = models.list_pretrained(f"{architecture}.*")
        if not known or ("." in name and name not in known):
            hint = suggestion(name, known) if known else "Set model.pretrained=false."
            raise SetupError(f"timm has no weights for model.arch={name}. {hint}")
        name = models.get_pretrained_cfg(name).hf_hub_id or name
    given = config_of(name)
    if not models.is_model(given.get("architecture", "")) or "pretrained_cfg" not in given:
        raise SetupError(f"model.arch={arch} is no model that this timm knows. Try model=hf.")
    blueprint = {key: it for key, it in given.items() if key in ("architecture", "model_args")}
    if not pretrained:
        return Published(blueprint)
    own = given["pretrained_cfg"] | given
    blueprint["settings"] = {key: own[key] for key in _FOR_LOADING if key in own}
    transform = models.data.resolve_data_config(pretrained_cfg=own)
    blueprint["processor"] = {
        "library": "timm",
        "settings": transform,
        "channels": transform["input_size"][0],
    }
    return Published(blueprint, weights_of(name), classes=_classes(own))


def _classes(settings: dict[str, Any]) -> tuple[str, ...]:
    """Those without a name go by their numbers."""
    numbers = [str(number) for number in range(settings.get("num_classes", 1000))]
    names = settings.get("label_names") or numbers
    if isinstance(names, dict):
        names = [names.get(number, number) for number in numbers]
    return tuple(map(str, names))


def timm(
    input_shape: Shape,
    outputs: int,
    *,
    published: Published,
    arch: str,
    pretrained: bool = True,
    classes: Sequence[str] | None = None,
    **options: Any,
) -> nn.Module:
    """`options` go to `timm.create_model`."""
    models = library("timm", "timm")
    blueprint = published.blueprint
    channels, *size = image_shape(input_shape, "A timm model")
    name = blueprint["architecture"]
    settings = blueprint.get("settings")
    if published.weights:
        settings = blueprint["settings"] | {"file": str(published.weights[0])}
    usual = models.get_pretrained_cfg(name)
    if usual and usual.fixed_input_size and tuple(size) != usual.input_size[1:]:
        options.setdefault("img_size", size[0] if size[0] == size[1] else tuple(size))

    def built(count: int) -> nn.Module:
        shapes = {"num_classes": count, "in_chans": channels}
        return models.create_model(
            name,
            pretrained=bool(published.weights),
            pretrained_cfg=settings,
            **blueprint.get("model_args", {}) | shapes | options,
        )

    model = built(outputs)
    if rows := heads.rows_by_name(published.classes, classes):
        heads.copy_output(model, built(len(published.classes)).state_dict(), rows)
    elif len(published.classes) == outputs:
        heads.reset_output(model)
    return model
