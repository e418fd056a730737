"""Networks written as in Frenkel et al. 2019: CONV_32_5_1_2_FC_1000_FC_10."""

import re

from fa_runner.errors import SetupError
from fa_runner.models.stack import Shape, Stack, StackBuilder

_SIZE = r"_(0*[1-9]\d*)"
_CONV = re.compile(rf"CONV{_SIZE * 3}_(\d+)_")
_FC = re.compile(rf"FC{_SIZE}_")


def topology(
    input_shape: Shape,
    outputs: int,
    *,
    spec: str,
    activation: str = "tanh",
    output_activation: str = "identity",
    dropout: float = 0.0,
    zero_init: bool = False,
    freeze_conv: bool = False,
) -> Stack:
    """A CONV is a convolution, the activation and 2×2 max-pooling; an FC has dropout before it."""
    rest = f"{str(spec).strip().upper()}_"
    builder = StackBuilder(input_shape, activation, dropout)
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
