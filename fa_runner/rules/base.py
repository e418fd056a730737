"""What a rule is: a few lines of mathematics that know nothing of hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from fa_runner.rules.feedback import Distribution, Feedback
from fa_runner.rules.limits import Limits


class Rule:
    """Holds the options of the feedback path. Rules without one accept and ignore them."""

    name: ClassVar[str]
    learns_feedback: ClassVar[bool] = False  # an optimizer has to step B
    freezes: ClassVar[bool] = False
    transports: ClassVar[bool] = False  # signals may pass through Wᵀ

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(
        self,
        *,
        distribution: str | Callable[[Tensor], Any] = "he_uniform",
        fan: str = "in",
        gain: float = 1.0,
        noise_mean: float = 0.0,
        noise_std: float = 0.0,
        feedback_bits: int | None = None,
        error_bits: int | None = None,
        sparsity: float = 0.0,
    ) -> None:
        self.distribution = Distribution(distribution, fan, gain)
        self.limits = Limits(noise_mean, noise_std, feedback_bits, error_bits, sparsity)


class LayerwiseRule(Rule):
    """Sends δ to a layer's input through B, where backprop uses W."""

    def refresh(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        """Change `matrix`, which is B, in place before a training pass."""

    def prepare(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        """Called once, when B has been drawn."""


@dataclass(frozen=True)
class Batch:
    """What a direct rule may know about one training pass."""

    size: int | Tensor  # N: how many rows the loss averages over; ignored labels do not count
    targets: Tensor | None  # t, shaped like the error; labels are one-hot
    has_labels: bool
    indices: Tensor | None
    loss_scale: float | Tensor
    probing: bool  # a measurement, from which the rule must not learn


class DirectRule(Rule):
    """Sends one vector of the output's size straight to every tap, through that tap's B."""

    needs_targets: ClassVar[bool] = False
    needs_indices: ClassVar[bool] = False
    needs_size: ClassVar[bool] = True  # false saves counting the labels that are not ignored
    output_sign: ClassVar[int] = 1  # B at the output, for the weight angle, is this times I
    update_in_forward = False

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        """The vector to project, from e, the mean loss's gradient at the output."""
        raise NotImplementedError(f"{type(self).__name__} must define source(error, batch).")

    def scale(self, width: int) -> float:
        """A factor on the signal at a tap with this many units."""
        return 1.0

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        pass

    def synchronize(self) -> None:
        """Share between distributed ranks what each has seen alone."""
