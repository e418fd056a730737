from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from fa_runner.options import Positive
from fa_runner.rules.base import DRAWING, PROJECTING, TAPPING
from fa_runner.rules.pass_rule import Network, PassRule
from fa_runner.torch_compat import in_dispatch_mode

_LEAST_PIECE = 2**18  # numbers. For fewer, a further thread gains nothing.


class MeZO(PassRule):
    """Malladi et al. 2023: the gradient of all weights is z [C(θ + εz) − C(θ − εz)] / 2ε.

    z is normal, and is drawn again wherever it is needed. `samples` averages several draws. No
    pass keeps its activations, and none runs at θ itself, so the step reports the passes' mean loss
    and the last one's output.
    """

    tapped = needs_targets = False
    ignores = DRAWING | PROJECTING | TAPPING
    needs_float32 = True
    steps_in_place = True

    def __init__(
        self,
        *,
        epsilon: Positive = 1e-3,
        samples: Annotated[int, Field(ge=1, le=10**4)] = 1,
        dropout: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.epsilon = epsilon
        self.samples = samples
        self.keeps_dropout = dropout

    @torch.no_grad()
    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        weights = network.parameters()
        generator = network.generator()
        positions = [generator.get_state()]  # where each sample's z begins in the stream
        losses = []
        for sample in range(self.samples):
            direction = _Direction(weights, generator, positions[sample])
            for epsilon in (self.epsilon, -self.epsilon):
                is_last = sample == self.samples - 1 and epsilon < 0
                with network.replacing(partial(direction.moved, epsilon)):
                    trace = network.run(x) if is_last else network.observe(x)
                    losses.append(network.loss(trace))
                output = trace.output if is_last else None
                del trace  # or the next pass would hold these logits beside its own
            if sample < self.samples - 1:
                positions.append(direction.position_before(len(weights)))

        pairs = zip(losses[::2], losses[1::2], strict=True)
        slopes = [(up - down) / (2 * self.epsilon * self.samples) for up, down in pairs]
        streams = [torch.Generator(generator.device).set_state(start) for start in positions[:-1]]
        for place, weight in enumerate(weights):
            gradient = direction.part(place).mul_(slopes[-1])
            for stream, slope in zip(streams, slopes, strict=False):
                gradient.add_(_normal_like(weight, stream).mul_(slope))
            network.add_gradient(weight, gradient)
            del gradient
        return output, torch.stack(losses).mean()


class _Direction:
    """One z. Its parts follow each other in the stream, and a pass may ask in any order."""

    def __init__(
        self, weights: list[nn.Parameter], generator: torch.Generator, start: Tensor
    ) -> None:
        self._weights = weights
        self._places: dict[Tensor, int] = {weight: place for place, weight in enumerate(weights)}
        self._generator = generator
        self._positions = [start]
        self._next: int | None = None  # the place at which the generator stands
        self._piece_positions: dict[int, list[Tensor]] = {}  # within the large parts

    def moved(self, epsilon: float, weight: Tensor) -> Tensor:
        z = self.part(self._places[weight])
        if weight.is_contiguous():
            return z.mul_(epsilon).add_(weight)
        return weight.add(z, alpha=epsilon)  # which keeps a kernel's memory layout

    def position_before(self, place: int) -> Tensor:
        while len(self._positions) <= place:
            self.part(len(self._positions) - 1)
        return self._positions[place]

    def part(self, place: int) -> Tensor:
        """A CPU draws with one thread. A part that is drawn again can use all, piece by piece."""
        z = self._weights[place].new_empty(self._weights[place].shape)
        pieces = _pieces_of(z)
        if len(pieces) == len(starts := self._piece_positions.get(place, [])):
            with ThreadPoolExecutor(len(pieces) - 1) as pool:
                others = pool.map(_draw, pieces[1:], starts[1:])
                _draw(pieces[0], starts[0])
                list(others)
            return z
        if place != self._next:
            self._generator.set_state(self.position_before(place))
        for piece in pieces:
            if len(pieces) > 1:
                self._piece_positions.setdefault(place, []).append(self._generator.get_state())
            piece.normal_(generator=self._generator)
        self._next = place + 1
        if place + 1 == len(self._positions):
            self._positions.append(self._generator.get_state())
        return z


def _pieces_of(z: Tensor) -> Sequence[Tensor]:
    """They are cut at multiples of 16, so that they get the numbers of one whole draw."""
    count = min(torch.get_num_threads(), z.numel() // _LEAST_PIECE)
    if count < 2 or not z.is_cpu or in_dispatch_mode():
        return [z]
    size = z.numel() // count // 16 * 16
    return z.view(-1).tensor_split([size * number for number in range(1, count)])


def _normal_like(weight: Tensor, generator: torch.Generator) -> Tensor:
    z = weight.new_empty(weight.shape)
    for piece in _pieces_of(z):
        piece.normal_(generator=generator)
    return z


def _draw(piece: Tensor, position: Tensor) -> None:
    piece.normal_(generator=torch.Generator().set_state(position))
