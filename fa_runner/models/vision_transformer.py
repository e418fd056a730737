"""A small vision transformer."""

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.models.stack import Shape, image_shape


class VisionTransformer(nn.Module):
    def __init__(
        self, shape: Shape, outputs: int, patch: int, width: int, blocks: list[nn.Module]
    ) -> None:
        super().__init__()
        self.patches = nn.Conv2d(shape[0], width, patch, patch)
        tokens = (shape[1] // patch) * (shape[2] // patch)
        self.positions = nn.Parameter(torch.randn(tokens, width) * 0.02)
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width)
        self.fc = nn.Linear(width, outputs)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.fc(self.norm(self.blocks(tokens)).mean(1))


def vit(
    input_shape: Shape,
    outputs: int,
    *,
    patch: int = 4,
    width: int = 64,
    depth: int = 4,
    heads: int = 4,
    dropout: float = 0.0,
) -> nn.Module:
    _, rows, columns = image_shape(input_shape, "A vision transformer")
    if rows % patch or columns % patch:
        raise SetupError(f"model.patch={patch} must divide the images' size, {rows}×{columns}.")
    if width % heads:
        raise SetupError(f"model.heads={heads} must divide model.width={width}.")
    blocks: list[nn.Module] = [
        nn.TransformerEncoderLayer(
            width, heads, 2 * width, dropout, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(depth)
    ]
    return VisionTransformer(input_shape, outputs, patch, width, blocks)
