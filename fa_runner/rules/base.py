"""What a rule is: a few lines of mathematics that know nothing of hooks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from fa_runner.errors import SetupError, require_choice
from fa_runner.layers.base import Layer
from fa_runner.options import checking_options, recording_options, set_by_subclass
from fa_runner.rules.feedback import Distribution, Feedback, Limits
from fa_runner.streams import global_streams_restored

# The options that every rule accepts, by what they concern.
DRAWING = frozenset({"distribution", "fan", "gain"})
LIMITS = frozenset({"noise_mean", "noise_std", "feedback_bits", "error_bits", "sparsity"})
PROJECTING = frozenset({"share_feedback", "error_at"})
TAPPING = frozenset({"taps", "tap_position", "inner", "parts"})


class Rule:
    """The base of all rules. Its class attributes tell the plan what the rule does and needs."""

    name: ClassVar[str]
    ignores: ClassVar[frozenset[str]] = frozenset()  # shared options that have no effect under it
    is_layerwise: ClassVar[bool] = False  # it says how a layer passes its δ down
    uses_transposed_weights: ClassVar[bool] = False  # it passes δ down through Wᵀ
    tapped: ClassVar[bool] = False  # its signals arrive at taps, where the graph is cut
    per_layer: ClassVar[bool] = False  # each layer has a signal of its own, and passes none down
    freezes: ClassVar[bool] = False
    owns_pass: ClassVar[bool] = False  # one forward and one backward pass are not enough
    needs_blocks: ClassVar[bool] = False  # and it may send a gradient to the input of a block
    copies_blocks: ClassVar[bool] = False  # its heads are made of the model's later blocks
    learns_feedback: ClassVar[bool] = False  # an optimizer has to step B
    needs_error: ClassVar[bool] = True  # false allows `update_in_forward`
    needs_targets: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = False  # one class for each row, and no other kind of target
    needs_indices: ClassVar[bool] = False
    needs_float32: ClassVar[bool] = False  # it takes differences that bf16 or TF32 would lose
    reads_loss: ClassVar[bool] = True  # false saves keeping the logits for the backward pass
    default_inner: ClassVar[str | None] = None  # without one: BP in parts, else FA with a warning
    refuses: ClassVar[frozenset[str]] = frozenset()  # hardware limits that have no meaning for it
    # It gives each weight its whole gradient in one `add_gradient`, after its last pass.
    steps_in_place: ClassVar[bool] = False
    update_in_forward = False
    checkpoint = False  # it runs each block again in the backward pass
    keeps_dropout = True
    freezes_after: int | None = None  # so many epochs, after which only the output layer learns

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        if "__init__" in vars(cls):
            cls.__init__ = checking_options(cls.__init__)  # type: ignore[method-assign]
        if not vars(cls).keys().isdisjoint({"source", "signal", "objective"}):
            cls.reads_loss = vars(cls).get("reads_loss", True)

    @classmethod
    def values_for_ancestors(cls) -> dict[str, Any]:
        """Those that it sets for the options of its ancestors, if it is given none."""
        if cls.__module__.startswith("fa_runner."):
            return {}
        with global_streams_restored(torch.device("cpu")):
            return set_by_subclass(cls)

    @recording_options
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
        share_feedback: bool = False,
        error_at: str = "output",
    ) -> None:
        require_choice("error_at", error_at, ("output", "features"))
        self.distribution = Distribution(distribution, fan, gain)
        self.limits = Limits(noise_mean, noise_std, feedback_bits, error_bits, sparsity)
        self.share_feedback = share_feedback
        self.projects_features = error_at == "features" and "error_at" not in self.ignores

    def check(self) -> None:
        """Raise SetupError if the rule cannot be used as it stands."""

    def signal_name(self, is_last_tap: bool) -> str:
        """What the wiring calls the signal at a tap."""
        return self.name

    def kfac_obstacle(self) -> str | None:
        """Why K-FAC cannot precondition this rule, if it cannot."""
        if self.update_in_forward:
            return "K-FAC needs the graph that update_in_forward frees. Use one of them."
        return None

    def working_memory(self, samples: int, outputs: int, layers: Sequence[Layer]) -> dict[str, int]:
        """The bytes that it needs besides its feedback and heads, by what they hold.

        `samples` is the size of the training set, and `layers` are those that it passes δ through.
        """
        return {}

    def reserve(self, samples: int, error: Tensor) -> None:
        """Says how many training samples there are. `error` has the form of one sample's."""

    def tensors(self) -> list[Tensor]:
        """Those of its state that a step reads or changes in place, once it has `reserve`d."""
        return []

    @classmethod
    def has_own_prediction(cls) -> bool:
        return False

    def defines(self, method: str, family: type) -> bool:
        return getattr(type(self), method) is not getattr(family, method)

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        pass

    def synchronize(self) -> None:
        """Share between distributed ranks what each has seen alone."""


class LayerwiseRule(Rule):
    """Sends δ to a layer's input through B, where backprop uses W."""

    is_layerwise = True
    ignores = PROJECTING | TAPPING

    def refresh(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        """Change `matrix`, which is B, in place before a training pass."""

    def prepare(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        """Called once, when B has been drawn."""


class Loss(Protocol):
    """The loop's loss, which is read when one of these is first called."""

    def weights(self) -> float | Tensor: ...

    def size(self) -> int | Tensor: ...

    def scale(self) -> float | Tensor: ...

    def is_even(self) -> bool: ...

    def kind(self, advice: str) -> str: ...

    def error_of_zero_output(self, kind: str) -> Tensor: ...


@dataclass(frozen=True)
class Batch:
    """What a rule may know about one training pass."""

    loss: Loss
    targets: Tensor | None  # t, shaped like the error; labels are one-hot
    has_labels: bool
    indices: Tensor | None
    probing: bool  # a measurement, from which the rule must not learn
    count_steps: Callable[[], int]
    lay_out: Callable[[Tensor], Tensor] | None = None  # from the error's rows to those at hand

    @property
    def step(self) -> int:
        """How many real steps were taken before this pass."""
        return self.count_steps()

    @property
    def weights(self) -> float | Tensor:
        """w: the factor on each row's own loss. It is 1/N for a mean, and 0 in an ignored row."""
        return self._laid_out(self.loss.weights())

    @property
    def size(self) -> int | Tensor:
        """N: how many rows the loss counts."""
        return self.loss.size()

    @cached_property
    def sample_weights(self) -> float | Tensor:
        """Each sample's w. With a row for each position, it is the mean of those that count."""
        if not isinstance(weights := self.weights, Tensor):
            return weights
        return weights.flatten(1).sum(1) / weights.flatten(1).ne(0).sum(1).clamp(min=1)

    @property
    def total_weight(self) -> float | Tensor:
        """Σw, the factor on the mean loss. It is 1 if no row counts, so that it can divide."""
        total = self.loss.scale()
        return torch.where(total == 0, 1, total) if isinstance(total, Tensor) else total or 1.0

    @property
    def loss_scale(self) -> float | Tensor:
        """N · w: one number, unless rows that count have different weights."""
        if self.loss.is_even():
            return self.loss.scale()
        weights = torch.as_tensor(self.loss.weights())
        return self._laid_out(torch.where(weights == 0, self.loss.scale(), weights * self.size))

    def per_sample(self, error: Tensor) -> Tensor:
        """e / w: the error of each row's own loss, and zero in an ignored row."""
        weights = self.weights
        if isinstance(weights, Tensor):
            return torch.where(weights == 0, 0, error * weights.reciprocal())
        return error * (1 / weights if weights else 0)

    def for_rows(self, targets: Tensor | None, lay_out: Callable[[Tensor], Tensor]) -> "Batch":
        """The same for a tap's rows, which may be others than the error's."""
        known = self.has_labels, self.indices, self.probing, self.count_steps
        return Batch(self.loss, targets, *known, lay_out)

    def _laid_out(self, values: float | Tensor) -> float | Tensor:
        return self.lay_out(values) if self.lay_out and isinstance(values, Tensor) else values


class DirectRule(Rule):
    """Sends one vector of the output's size straight to every tap, through that tap's B."""

    tapped = True
    output_sign: ClassVar[int] = 1  # B at the output, for the weight angle, is this times I

    def source(self, error: Tensor, batch: Batch) -> Tensor:
        """The vector to project, from e, the loss's gradient at the output."""
        raise NotImplementedError

    def scale(self, width: int) -> float:
        """A factor on the signal at a tap with this many units."""
        return 1.0

    def check(self) -> None:
        if not self.defines("source", DirectRule):
            raise SetupError(f"{self.name} must define source(error, batch).")
        if self.projects_features and self.needs_targets:
            raise SetupError(
                f"{self.name} needs targets, and the features have none. Use error_at=output."
            )
