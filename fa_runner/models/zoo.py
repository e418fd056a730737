"""torchvision's classifiers, unedited."""

from typing import Any

from torch import Tensor, nn

from fa_runner.errors import require_choice
from fa_runner.models.stack import Shape, image_shape


def torchvision_model(input_shape: Shape, outputs: int, *, arch: str, **options: Any) -> nn.Module:
    from torchvision import models

    require_choice("model.arch", arch, models.list_models(models))
    channels, side, _ = image_shape(input_shape, "A torchvision model")
    if arch.startswith("vit_"):
        options.setdefault("image_size", side)
    if arch in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, **options}
    model = models.get_model(arch, num_classes=outputs, **options)
    if channels == 1:
        model.register_forward_pre_hook(_grey_as_colour)
    return model


def _grey_as_colour(module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].expand(-1, 3, -1, -1)
