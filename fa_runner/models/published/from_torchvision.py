"""`model=torchvision`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, first_line, require_choice
from fa_runner.models.published import heads
from fa_runner.models.published.files import Published
from fa_runner.models.sequential import Shape, image_shape


def look_up(arch: str, chosen: str) -> Published:
    from torchvision import models

    require_choice("model.arch", arch, models.list_models(models))
    known = models.get_model_weights(arch).__members__
    name = chosen.rpartition(".")[2]
    require_choice("model.weights", name, known)
    weights = known[name]
    file = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)
    try:
        if not file.exists():
            weights.get_state_dict(check_hash=True)
    except OSError as error:
        raise SetupError(
            f"Cannot download {weights.url} ({first_line(error)}). Connect, or save it as {file}."
        ) from None
    processor = {"library": "torchvision", "settings": {"weights": str(weights)}, "channels": 3}
    blueprint = {"name": weights.name, "processor": processor}
    return Published(blueprint, (file,), classes=tuple(weights.meta["categories"]))


def torchvision_model(
    input_shape: Shape,
    outputs: int,
    *,
    arch: str,
    pretrained: bool = False,
    weights: str | None = None,
    published: Published | None = None,
    classes: Sequence[str] | None = None,
    **options: Any,
) -> nn.Module:
    """`weights` names another set than the one that `pretrained` takes."""
    from torchvision import models

    if published:  # `arch` may be the folder of an adapter
        arch = published.blueprint.get("architecture", arch)
    require_choice("model.arch", arch, models.list_models(models))
    channels, side, _ = image_shape(input_shape, "A torchvision model")
    if arch.startswith("vit_"):
        options.setdefault("image_size", side)
    if arch in ("googlenet", "inception_v3"):
        usual = {"aux_logits": False, "init_weights": True, "transform_input": bool(published)}
        options = usual | options
    model = models.get_model(arch, num_classes=outputs, **options)
    if published and published.weights:
        trained = models.get_model(arch, weights=published.blueprint["name"]).state_dict()
        _load_features(model, trained, arch)
        if rows := heads.rows_by_name(published.classes, classes):
            heads.copy_output(model, trained, rows)
    if channels == 1:
        model.register_forward_pre_hook(_grey_as_colour)
    return model


def _load_features(model: nn.Module, trained: dict[str, Tensor], arch: str) -> None:
    output = heads.output_layers(model)
    own = model.state_dict()
    features = {key: trained[key] for key in own if key.rpartition(".")[0] not in output}
    for key, value in features.items():
        if value.shape != own[key].shape:
            raise SetupError(f"The weights of {arch} do not fit {key} at this image size.")
    model.load_state_dict(own | features)


def _grey_as_colour(module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].expand(-1, 3, -1, -1)
