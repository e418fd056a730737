"""The CIFAR ResNets of He et al. 2016, and a small vision transformer."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.models.sequential import Shape, image_shape
from fa_runner.options import Count, Depth, Fraction


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(width)
        self.skip: nn.Module = nn.Identity()
        if stride > 1:
            shrink = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.skip = nn.Sequential(shrink, nn.BatchNorm2d(width))

    def forward(self, inputs: Tensor) -> Tensor:
        branch = self.norm2(self.conv2(self.norm1(self.conv1(inputs)).relu_()))
        return (branch + self.skip(inputs)).relu_()


def resnet(input_shape: Shape, outputs: int, *, depth: Depth, width: Count = 16) -> nn.Module:
    if depth < 8 or depth % 6 != 2:
        raise SetupError(f"model.depth must be 6n + 2, such as 20, 32 or 56, not {depth}.")
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(image_shape(input_shape, "A ResNet")[0], width, 3, 1, 1, bias=False),
        norm=nn.BatchNorm2d(width),
        act=nn.ReLU(inplace=True),
    )
    per_stage = depth // 6
    for index in range(3 * per_stage):
        stride = 2 if index in (per_stage, 2 * per_stage) else 1
        parts[f"block{index + 1}"] = ResidualBlock(width, width * stride, stride)
        width *= stride
    parts.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(width, outputs))
    return nn.Sequential(parts)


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
    patch: Count = 4,
    width: Count = 64,
    depth: Depth = 4,
    heads: Count = 4,
    dropout: Fraction = 0.0,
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
