from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fa_runner.options import Positive
from fa_runner.rules.base import DRAWING, PROJECTING, TAPPING
from fa_runner.rules.pass_rule import Network, PassRule


class MeZO(PassRule):
    """Malladi et al. 2023: the gradient of all weights is z [C(θ + εz) − C(θ − εz)] / 2ε.

    z is normal, and is drawn again wherever it is needed. `samples` averages several draws. No
    pass keeps its activations, and none runs at θ itself, so the step reports the passes' mean loss
    and the last one's output.
    """

    tapped = needs_targets = False
    ignores = DRAWING | PROJECTING | TAPPING
    needs_float32 = True

    def __init__(
        self,
        *,
        epsilon: Positive = 1e-3,
        samples: Annotated[int, Field(ge=1, le=10**4)] = 1,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.epsilon = epsilon
        self.samples = samples

    @torch.no_grad()
    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        weights = network.parameters()
        generator = network.generator()
        starts = []
        losses = []

        def directions(start: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            generator.set_state(start)
            return ((w, w.new_empty(w.shape).normal_(generator=generator)) for w in weights)

        # Subtracting εz again would not give every bit back. The gradients take this copy's place.
        kept: dict[Tensor, Tensor] = {w: w.clone() for w in weights}
        try:
            for sample in range(self.samples):
                starts.append(generator.get_state())
                for epsilon in (self.epsilon, -self.epsilon):
                    for w, z in directions(starts[-1]):
                        w.copy_(kept[w]).add_(z, alpha=epsilon)
                    is_last = sample == self.samples - 1 and epsilon < 0
                    trace = network.run(x) if is_last else network.observe(x)
                    losses.append(network.loss(trace))
                    output = trace.output if is_last else None
                    del trace  # or the next pass would hold these logits beside its own
        finally:
            for w in weights:
                w.copy_(kept.pop(w))
        for start, up, down in zip(starts, losses[::2], losses[1::2], strict=True):
            slope = (up - down) / (2 * self.epsilon * self.samples)
            for w, z in directions(start):
                network.add_gradient(w, z.mul_(slope))
        return output, torch.stack(losses).mean()
