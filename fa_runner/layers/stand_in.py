"""A module for a weight that has none, so that hooks can see where it is applied."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fa_runner.layers.origins import Origin, Root
from fa_runner.torch_compat import in_transform, unseen_by_modes

Form = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of inputs, weight and bias


class StandIn(nn.Module):
    """It is no part of the model. `sources` are the weight's parameters, the largest first."""

    def __init__(
        self, form: Any, origin: Origin, sources: list[Root], bias: tuple[str, Root] | None
    ) -> None:
        super().__init__()
        self.form, self.origin = form, origin
        self.route: Form | None = None  # the latest call's map, where each has its own
        self.computed = False
        self.takes_constants = False  # its input may come from the model's own tensors
        self._sources, self._bias = sources, bias
        self._operands: Any = None
        self._applied: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"route": None}

    def sources(self) -> list[Tensor]:
        return [getattr(*root) for root in self._sources]

    @property
    def weight(self) -> Tensor:
        first = getattr(*self._sources[0])
        return self._applied.to(first) if self.computed else first

    @property
    def bias(self) -> Tensor | None:
        return getattr(*self._bias[1]) if self._bias else None

    def remember(self, weight: Tensor) -> None:
        if self.computed and not in_transform():
            self._applied = weight.detach()

    def run(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, bias_origin: Origin | None
    ) -> Tensor:
        self.remember(weight)
        owns_bias = self._bias and bias_origin and bias_origin.parameters == {self._bias[0]}
        self._operands = weight, bias if owns_bias else None
        try:
            output = self(inputs)
        finally:
            self._operands = None
        if bias is None or owns_bias:
            return output
        # Any other bias is a shift like any other, and has to stay in the graph as one.
        with unseen_by_modes():
            spatial = (1,) * getattr(self.form, "rank", 0)
            return output + bias.reshape(bias.shape + spatial).to(output.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.route or self.form)(inputs, *self._operands)
