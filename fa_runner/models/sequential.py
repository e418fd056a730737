"""Networks that are one chain of layers: MLPs and plain conv nets."""

import math
import re
from collections.abc import Sequence

from torch import Tensor, nn

from fa_runner.errors import SetupError, require_choice
from fa_runner.models.initialisation import initialise
from fa_runner.options import Count, Depth, Fraction, Positive, Text, Widths

Shape = tuple[int, ...]
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}


class Chain(nn.Sequential):
    """Its step is known to be the same when it is replayed from a recording."""


class ChainBuilder:
    """Adds named layers to a `Chain`, and keeps track of the shape that they give."""

    def __init__(
        self,
        shape: Shape,
        activation: str,
        dropout: float,
        norm: str = "none",
        *,
        init: str,
        bias: bool = True,
        input_dropout: bool = True,
    ) -> None:
        require_choice("model.activation", activation, ACTIVATIONS)
        require_choice("model.norm", norm, ("none", "batch", "layer"))
        self.shape = shape
        self.chain = Chain()
        self._activation = activation
        self._dropout = dropout
        self._norm = norm
        self._init = init
        self._bias = bias
        self._input_dropout = input_dropout
        self._depth = 0

    def conv(self, channels: int, kernel: int, stride: int, padding: int) -> None:
        in_channels, *sides = image_shape(self.shape, "A convolution")
        self._depth += 1
        self._add("conv", nn.Conv2d(in_channels, channels, kernel, stride, padding))
        self._resize(channels, [(side + 2 * padding - kernel) // stride + 1 for side in sides])

    def pool(self, size: int = 2, kind: type[nn.MaxPool2d | nn.AvgPool2d] = nn.MaxPool2d) -> None:
        self._add("pool", kind(size))
        self._resize(self.shape[0], [side // size for side in self.shape[1:]])

    def normalize(self) -> None:
        width = self.shape[0]
        is_map = len(self.shape) > 1
        if self._norm == "batch":
            self._add("norm", nn.BatchNorm2d(width) if is_map else nn.BatchNorm1d(width))
        elif self._norm == "layer":
            self._add("norm", nn.GroupNorm(1, width) if is_map else nn.LayerNorm(width))

    def activate(self, *, norm: bool = True) -> None:
        if norm:
            self.normalize()
        self._add("act", ACTIVATIONS[self._activation]())

    def hidden(self, widths: Sequence[int]) -> None:
        for width in widths:
            self._linear(width)
            self.activate()

    def finish(
        self, outputs: int, zero_init: bool, freeze_conv: bool = False, last: str = "identity"
    ) -> Chain:
        require_choice("model.output_activation", last, ACTIVATIONS)
        if zero_init and self._init not in ("default", "pytorch"):
            raise SetupError(
                f"model.zero_init=true would undo model.init={self._init}. Choose one."
            )
        self._linear(outputs)
        if last != "identity":
            self._add("act", ACTIVATIONS[last]())
        initialise(self.chain, self._init, self._activation, self._norm)
        for module in self.chain:
            if freeze_conv and isinstance(module, nn.Conv2d):
                module.requires_grad_(False)
            elif zero_init and isinstance(module, nn.Conv2d | nn.Linear):
                for parameter in module.parameters():
                    nn.init.zeros_(parameter)
        return self.chain

    def _linear(self, width: int) -> None:
        self._depth += 1
        if len(self.shape) > 1:
            self.chain.add_module("flatten", nn.Flatten())
        if self._dropout and (self._input_dropout or self._depth > 1):
            self._add("drop", nn.Dropout(self._dropout))
        self._add("fc", nn.Linear(math.prod(self.shape), width, self._bias))
        self.shape = (width,)

    def _add(self, kind: str, module: nn.Module) -> None:
        self.chain.add_module(f"{kind}{self._depth}", module)

    def _resize(self, channels: int, sides: list[int]) -> None:
        if min(sides) < 1:
            raise SetupError(
                f"Layer {self._depth} shrinks its {self.shape[1]}×{self.shape[2]} input to "
                "nothing. Use fewer convolutions, smaller kernels or more padding."
            )
        self.shape = (channels, *sides)


def image_shape(shape: Shape, who: str) -> Shape:
    if len(shape) != 3:
        raise SetupError(f"{who} needs images, but its input has the shape {shape}. Use model=mlp.")
    return shape


def mlp(
    input_shape: Shape,
    outputs: int,
    *,
    hidden: Widths | None = None,
    width: Count | None = None,
    depth: Depth | None = None,
    activation: str = "relu",
    output_activation: str = "identity",
    norm: str = "none",
    dropout: Fraction = 0.0,
    input_dropout: bool = True,
    bias: bool = True,
    init: str = "default",
    zero_init: bool = False,
    zero_output: bool = False,
) -> Chain:
    if (hidden is None) != bool(width and depth):
        raise SetupError("An MLP needs either hidden, or both width and depth.")
    builder = ChainBuilder(
        input_shape, activation, dropout, norm, init=init, bias=bias, input_dropout=input_dropout
    )
    builder.hidden([width] * depth if width and depth else hidden or [])
    chain = builder.finish(outputs, zero_init, last=output_activation)
    if zero_output:
        weights = [module.weight for module in chain if isinstance(module, nn.Linear)]
        nn.init.zeros_(weights[-1])
    return chain


def cnn(
    input_shape: Shape,
    outputs: int,
    *,
    channels: Widths,
    hidden: Widths,
    kernel: Count = 3,
    activation: str = "relu",
    norm: str = "batch",
    dropout: Fraction = 0.0,
    init: str = "default",
    zero_init: bool = False,
    freeze_conv: bool = False,
) -> Chain:
    builder = ChainBuilder(input_shape, activation, dropout, norm, init=init)
    for width in channels:
        builder.conv(width, kernel, 1, kernel // 2)
        # Pooling first leaves a quarter of the work to the norm, the activation and the feedback.
        builder.pool()
        builder.activate()
    builder.hidden(hidden)
    return builder.finish(outputs, zero_init, freeze_conv)


def wide_cnn(
    input_shape: Shape,
    outputs: int,
    *,
    channels: Widths,
    hidden: Widths,
    first_pool: Count = 4,
    kernel: Count = 3,
    activation: str = "relu",
    norm: str = "batch",
    dropout: Fraction = 0.0,
    init: str = "default",
    zero_init: bool = False,
    freeze_conv: bool = False,
) -> Chain:
    """Averages of rectified filters are useful features even while the filters are random
    (Coates et al. 2011), and the norm behind them gives the next layer centred inputs.
    """
    builder = ChainBuilder(input_shape, activation, dropout, norm, init=init)
    for index, width in enumerate(channels):
        builder.conv(width, kernel, 1, kernel // 2)
        builder.activate(norm=False)
        builder.pool(2 if index else first_pool, nn.AvgPool2d)
        builder.normalize()
    builder.hidden(hidden)
    return builder.finish(outputs, zero_init, freeze_conv)


def lenet(
    input_shape: Shape,
    outputs: int,
    *,
    activation: str = "relu",
    dropout: Fraction = 0.0,
    init: str = "default",
    zero_init: bool = False,
    freeze_conv: bool = False,
) -> Chain:
    """LeNet in the sizes that Caffe made usual: 20 and 50 channels, then 500 units."""
    builder = ChainBuilder(input_shape, activation, dropout, init=init)
    for width in (20, 50):
        builder.conv(width, 5, 1, 0)
        builder.activate()
        builder.pool()
    builder.hidden([500])
    return builder.finish(outputs, zero_init, freeze_conv)


def small_cnn(
    input_shape: Shape,
    outputs: int,
    *,
    activation: str = "relu",
    norm: str = "batch",
    dropout: Fraction = 0.0,
    init: str = "default",
) -> Chain:
    """The net of Bacho and Chu 2024, and of Lin et al.: 15 and 40 channels, then 128 units."""
    builder = ChainBuilder(input_shape, activation, dropout, norm, init=init)
    for width in (15, 40):
        builder.conv(width, 5, 1, 0)
        builder.activate()
    builder.pool()
    builder.hidden([128])
    return builder.finish(outputs, zero_init=False)


class Triangle(nn.Module):
    """relu(u − its mean over the channels) to a power (Coates et al. 2011, Journé et al. 2023)."""

    def __init__(self, power: float) -> None:
        super().__init__()
        self.power = power

    def forward(self, u: Tensor) -> Tensor:
        above = (u - u.mean(1, keepdim=True)).relu()
        # The offset keeps a root's slope finite at 0.
        return above if self.power == 1 else (above + 1e-12).pow(self.power)


def hebb_cnn(
    input_shape: Shape,
    outputs: int,
    *,
    width: Count = 96,
    gain: Positive = 25.0,
    dropout: Fraction = 0.5,
) -> Chain:
    """The net of Journé et al. 2023. Each unit's weights start with a length of about `gain`."""
    (channels, *sides) = image_shape(input_shape, "hebb_cnn")
    chain = Chain()
    if min(sides) < 8:
        raise SetupError("hebb_cnn halves an image three times, so it needs 8×8 pixels or more.")
    for depth, (kernel, power) in enumerate([(5, 0.7), (3, 1.4), (3, 1.0)], start=1):
        conv = nn.Conv2d(
            channels, width, kernel, 1, kernel // 2, bias=False, padding_mode="reflect"
        )
        nn.init.normal_(conv.weight, std=gain / math.sqrt(channels * kernel**2))
        chain.add_module(f"norm{depth}", nn.BatchNorm2d(channels, affine=False))
        chain.add_module(f"conv{depth}", conv)
        chain.add_module(f"act{depth}", Triangle(power))
        chain.add_module(f"pool{depth}", nn.MaxPool2d(4, 2, 1) if depth < 3 else nn.AvgPool2d(2))
        channels = width
        width = 4 * width
        sides = [side // 2 for side in sides]
    chain.add_module("flatten", nn.Flatten())
    chain.add_module("drop4", nn.Dropout(dropout))
    chain.add_module("fc4", nn.Linear(channels * math.prod(sides), outputs))
    return chain


_SIZE = r"_(0*[1-9]\d*)"
_CONV = re.compile(rf"CONV{_SIZE * 3}_(\d+)_")
_FC = re.compile(rf"FC{_SIZE}_")


def topology(
    input_shape: Shape,
    outputs: int,
    *,
    spec: Text,
    activation: str = "tanh",
    output_activation: str = "identity",
    dropout: Fraction = 0.0,
    init: str = "default",
    zero_init: bool = False,
    freeze_conv: bool = False,
) -> Chain:
    """A CONV is a convolution, the activation and 2×2 max-pooling; an FC has dropout before it."""
    rest = f"{str(spec).strip().upper()}_"
    builder = ChainBuilder(input_shape, activation, dropout, init=init)
    while match := _CONV.match(rest):
        builder.conv(*map(int, match.groups()))
        builder.activate()
        builder.pool()
        rest = rest[match.end() :]
    widths = []
    while match := _FC.match(rest):
        widths.append(int(match[1]))
        rest = rest[match.end() :]
    if rest or not widths:
        raise SetupError(
            f"Cannot read model.spec={spec} from '{rest[:-1] or 'its end'}'. Write any "
            "CONV_<channels>_<kernel>_<stride>_<padding>, then at least one FC_<units>."
        )
    if widths[-1] != outputs:
        raise SetupError(
            f"model.spec ends in FC_{widths[-1]}, but the data has {outputs} outputs. "
            f"End it in FC_{outputs}."
        )
    builder.hidden(widths[:-1])
    return builder.finish(outputs, zero_init, freeze_conv, output_activation)
