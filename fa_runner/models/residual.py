"""The CIFAR residual networks of He et al. 2016, with 1×1 convolutions where the size changes."""

from collections import OrderedDict

from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.models.stack import Shape, image_shape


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


def resnet(input_shape: Shape, outputs: int, *, depth: int, width: int = 16) -> nn.Module:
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
