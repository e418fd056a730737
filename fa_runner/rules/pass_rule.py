"""Rules that need more than one forward and one backward pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.rules.base import Batch
from fa_runner.rules.feedback import Channel, Feedback
from fa_runner.rules.tap_rule import Site, TapRule

AtTap = Callable[[str, Tensor], Tensor]  # from a tap's name and h, to what goes on in h's place
# With `per_layer`: by layer, what is added to its output before the activation.
Offsets = Mapping[str, Tensor] | None


@dataclass(frozen=True)
class Trace:
    """One forward pass."""

    output: Any  # what the model returned
    logits: Tensor  # of the shape (rows, outputs), or (batch, positions, outputs)
    activities: dict[str, Tensor]


class Block(Protocol):
    """The model from one tap to the next, for the present batch.

    Every call has the same dropout masks, and leaves running statistics as they are. A gradient
    reaches the input by the inner rule, and never goes on into the block that gave that input.
    """

    name: str  # of the tap at its end; the last is "output"
    input_shape: tuple[int, ...]  # of one sample

    def __call__(self, inputs: Any) -> Tensor: ...

    def parameters(self) -> list[nn.Parameter]: ...

    def masked(self, tensor: Tensor) -> Tensor:
        """A tensor of its output's shape, with zeros at padding."""

    def weighted(self, tensor: Tensor, batch: Batch) -> Tensor:
        """The same, with each sample's part times the weight of its loss, such as 1/N."""

    def per_sample(self, tensor: Tensor, batch: Batch) -> Tensor:
        """The same divided by that weight, and zero for a sample that the loss ignores."""

    def pull_back(self, inputs: Tensor, vector: Tensor) -> Tensor:
        """vector · ∂block/∂inputs, through the transposed weights whatever the inner rule is."""


@dataclass(frozen=True)
class Product:
    """A layer's call as a product of matrices, with a row for each sample, position or patch."""

    weight: Tensor
    matrix: Tensor  # the weight, in the shape (groups, units, inputs)
    inputs: Tensor  # (groups, rows, inputs), and zero at padding
    outputs: Tensor  # (groups, rows, units), without the bias
    as_weight: Callable[[Tensor], Tensor]  # from the shape of `matrix`


class Network(Protocol):
    """The model, as a rule that owns the pass may use it."""

    sites: list[Site]  # the taps or, with `per_layer`, the hidden layers
    outputs: int
    input_shape: tuple[int, ...] | None  # None unless it takes real numbers and has one output row

    @property
    def step(self) -> int:
        """How many real steps have been taken."""

    @property
    def is_feedforward(self) -> bool:
        """Whether each layer runs once, on vectors or conv maps, and no connection skips it."""

    def draw(self, name: str, shape: tuple[int, ...]) -> Feedback:
        """A matrix of the shape (outputs, *shape), which becomes `rule.feedback[name]`."""

    @property
    def blocks(self) -> Sequence[Block]:
        """The model cut at its taps. The first takes its input, and the last gives the logits."""

    def parameters(self) -> list[nn.Parameter]:
        """Those of the model that are trained."""

    def own(self, name: str, module: nn.Module, lr_scale: float = 1.0) -> nn.Module:
        """In `prepare`: the module is then moved, trained and saved with the rule."""

    def channel(self, name: str) -> Channel:
        """The feedback path to a tap, whose `carry` applies `error_bits` and the noise."""

    def generator(self) -> torch.Generator:
        """This step's stream, on the model's device. A resumed run gets the same ones."""

    def log(self, name: str, value: float | Tensor) -> None:
        """A number of this step. fa-run records its mean over each epoch as `rule/<name>`."""

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        """Add a gradient that autograd has not made. Under `steps_in_place` it is used up."""

    def replacing(self, replacement: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        """Inside, `replacement(w)` stands for each trained weight w, and autograd is off."""

    def update(self, parameter: Tensor, step: Tensor) -> None:
        """Add a step at once, past the optimizer. The angles take −step for the gradient."""

    def observe(self, x: Any, at_tap: AtTap | None = None, offsets: Offsets = None) -> Trace:
        """A pass that trains nothing and leaves no trace: the next has the same dropout masks."""

    def run(self, x: Any, at_tap: AtTap | None = None, offsets: Offsets = None) -> Trace:
        """A pass to learn from. No gradient crosses a tap, so an activity trains one block."""

    def products(self, x: Any) -> tuple[Trace, dict[str, Product]]:
        """`run`, with what each of the `sites` of a `per_layer` rule has multiplied."""

    def output(self, logits: Tensor) -> Any:
        """What the model would return with these logits."""

    def loss(self, trace: Trace | Tensor) -> Tensor:
        """The loop's loss on the loop's targets, for a pass or for the last block's logits."""

    def losses(self, trace: Trace | Tensor) -> Tensor:
        """That loss for each sample, such that their mean is `loss(trace)`."""

    def error(self, trace: Trace | Tensor) -> Tensor:
        """e, the gradient of that loss at the logits."""

    def batch(self, trace: Trace | Tensor) -> Batch: ...

    def weighted(self, name: str, signal: Tensor, batch: Batch) -> Tensor:
        """A signal for this activity, with each sample's part times the weight of its loss."""

    def scaled(self, name: str, signal: Tensor, factors: Tensor) -> Tensor:
        """The same with any factor for each sample."""

    def correlate(self, name: str, vector: Tensor, tensor: Tensor) -> Tensor:
        """The mean over rows of vectorᵀ · tensor, for one shaped as the logits and one as a tap."""

    def backward(self, loss: Tensor, signals: Mapping[Any, Tensor] | None = None) -> None:
        """Add the gradients of `loss`, and of signals for the last `run` or the blocks.

        A signal's key is the name of its tap, or the tensor that a block has returned.
        """


class PassRule(TapRule):
    """Define `train`. With `per_layer`, activities and signals belong to layers and not to taps."""

    owns_pass = True
    needs_products: ClassVar[bool] = False  # so that `attach` refuses layers that have none
    draws_at_taps: ClassVar[bool] = True  # false saves giving `at_tap` random streams of its own

    def prepare(self, network: Network) -> None:
        """Called once. Draw feedback here, or raise SetupError for a model that will not do."""

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        """One training pass, which returns the output and the loss to report."""
        raise NotImplementedError

    def review(self, logged: Mapping[str, float], steps: int) -> None:
        """Raise SetupError if what `train` has logged shows that the rule fails on this model.

        They are means over so many `steps`: the first alone, then each epoch or each 50.
        """

    def predict(self, network: Network, x: Any) -> Any:
        """Define this only if the prediction is not the model's output."""
        raise NotImplementedError

    @classmethod
    def has_own_prediction(cls) -> bool:
        return cls.predict is not PassRule.predict

    def check(self) -> None:
        if not self.defines("train", PassRule):
            raise SetupError(f"{self.name} must define train(network, x, y).")
        super().check()

    def kfac_obstacle(self) -> str | None:
        if self.teaches_taps:
            return None
        return f"K-FAC sends errors back from the output, and {self.name} has no path for them."
