import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.options import Positive
from fa_runner.rules.pass_rule import Block, Network, PassRule
from fa_runner.rules.tap_rule import CONVOLUTIONS, Site


class DTP(PassRule):
    """Difference target propagation (Lee et al. 2015): t_(l−1) = h_(l−1) + G_l(t_l) − G_l(h_l).

    The top tap's target is h − nudge · N · ∂C/∂h, and each block descends ‖f(h) − t‖² / 2N. The
    inverse G descends ‖G(f(h + ξ)) − (h + ξ)‖² / 2N, with ξ normal of deviation `noise`, at
    `inverse_lr_scale` times the rate. With `fixed_inverse` it stays random (Shibuya et al.).
    """

    refuses = frozenset({"feedback_bits", "sparsity"})
    needs_targets = False
    needs_float32 = True

    def __init__(
        self,
        *,
        nudge: Positive = 0.1,
        noise: Positive = 0.1,
        fixed_inverse: bool = False,
        inverse_lr_scale: Positive = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.nudge = nudge
        self.noise = noise
        self.fixed_inverse = fixed_inverse
        self.inverse_lr_scale = inverse_lr_scale

    def signal_name(self, is_last_tap: bool) -> str:
        return "DTP (by backprop through the output layer)" if is_last_tap else "DTP"

    def prepare(self, network: Network) -> None:
        sites = {site.name: site for site in network.sites}
        self.inverses = {}
        for below, block, above in zip(*(network.blocks[i:] for i in range(3)), strict=False):
            inverse = inverse_of(sites[block.name], above, sites[below.name], block)
            inverse.requires_grad_(not self.fixed_inverse)
            self.inverses[block.name] = network.own(block.name, inverse, self.inverse_lr_scale)

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        blocks = network.blocks
        outputs = list[Tensor]()
        for block in blocks:
            outputs.append(block(outputs[-1].detach() if outputs else x))
        logits = outputs[-1]
        h = [output.detach() for output in outputs[:-1]]
        loss = network.loss(logits)
        batch = network.batch(logits)
        signals = {}
        misses = []
        for index in reversed(range(len(h))):
            block, above = blocks[index : index + 2]
            if above is blocks[-1]:
                gap = above.pull_back(h[index], network.error(logits) * self.nudge)
                gap = block.per_sample(gap, batch)  # h − t
            else:
                inverse = self.inverses[above.name]
                project = partial(_difference, inverse, h[index + 1])
                gap = block.masked(network.channel(block.name).carry(gap, project))
                misses.append(block.weighted(self._miss(network, above, h[index]), batch).sum())
            signals[outputs[index]] = block.weighted(gap, batch)
        if misses:
            network.log("inverse_loss", sum(misses) / batch.total_weight)
        network.backward(loss + sum(misses), signals)
        return network.output(logits), loss

    def _miss(self, network: Network, block: Block, h: Tensor) -> Tensor:
        """Half the squared errors of this block's inverse."""
        with torch.no_grad():
            noisy = h + h.new_empty(h.shape).normal_(0, self.noise, generator=network.generator())
            output = block(noisy)
        return (self.inverses[block.name](output) - noisy).square() / 2


@torch.no_grad()
def _difference(inverse: nn.Module, h: Tensor, gap: Tensor) -> Tensor:
    return inverse(h) - inverse(h - gap)


def inverse_of(end: Site, above: Block, start: Site, block: Block) -> nn.Module:
    """tanh(Vh + c). Between two conv maps, V enlarges the upper one and convolves it."""
    layers: list[nn.Module]
    if len(end.shape) == len(start.shape) > 1:
        convolution = CONVOLUTIONS[len(end.shape) - 2](end.shape[0], start.shape[0], 3, padding=1)
        layers = [nn.Upsample(start.shape[1:]), convolution]
    elif len(end.shape) == 1 and _positions(end, above) == _positions(start, block):
        layers = [nn.Linear(end.shape[0], math.prod(start.shape)), nn.Unflatten(-1, start.shape)]
    else:
        raise SetupError(
            f"DTP has no inverse from the shape {above.input_shape} of tap '{end.name}' to the "
            f"shape {block.input_shape} of '{start.name}'. Choose other taps with taps=[...]."
        )
    inverse = nn.Sequential(*layers, nn.Tanh())
    weight, bias = inverse.parameters()
    nn.init.xavier_normal_(weight)
    nn.init.zeros_(bias)
    return inverse


def _positions(site: Site, reader: Block) -> tuple[int, ...]:
    """Those of a sequence, each of which is a row."""
    return reader.input_shape[: -len(site.shape)]
