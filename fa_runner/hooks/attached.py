"""A rule at work on a model: the object that `attach` returns."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, listing
from fa_runner.hooks.context import Context, Family, PassObserver, Stateful
from fa_runner.hooks.families.registry import Families
from fa_runner.hooks.fixed_point import FixedPointBiases
from fa_runner.hooks.float32 import Float32Guard
from fa_runner.hooks.freezing import Freezer
from fa_runner.hooks.loss.reader import StandardLoss
from fa_runner.hooks.pass_hooks import PassHooks
from fa_runner.hooks.preserving import preserving
from fa_runner.hooks.snapshot import is_users, mentions
from fa_runner.hooks.state import NOTHING, Given, LossFunction, Phase, Probe
from fa_runner.hooks.weight_limits import WeightLimits
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.layers.fused.unfuse import UnfusedForward
from fa_runner.planning.plan import Plan, name_the_output
from fa_runner.planning.wiring import Wire, describe_wiring
from fa_runner.ranks import average_gradients
from fa_runner.rules.feedback import Channel
from fa_runner.rules.pass_rule import PassRule
from fa_runner.torch_compat import next_serial_number

Indices = Tensor | Sequence[int] | None
_STEPS = "step counter"


class AttachedRule:
    """The only way in to the hooks. What docs/python.md does not name may change."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        example: Any,
        unfused_modules: list[UnfusedForward],
        *,
        seed: int,
        bias_fraction_bits: int | None,
        weight_bits: int | None,
        weight_noise: float,
    ) -> None:
        self.model, self._plan, main = model, plan, plan.assignment.default
        self._context = Context(model, plan, example, seed)
        self._state, self._families = self._context.state, Families(self._context)
        self.logged, self.lr_scales = self._context.logged, self._context.lr_scales
        # What the dry run has found. `output_shape` is None unless the model returns one tensor.
        self.flow, self.readout, self.layers = plan.flow, plan.readout, plan.layers
        self.taps, self.output_layers = list(plan.taps), plan.output_layers
        self.output_shape = plan.flow.output_shape
        self.has_unreached_layers = plan.flow.may_skip or len(plan.layers) > len(plan.flow.called)
        # What the rules need.
        self.name, self.owns_pass, rules = main.name, main.owns_pass, self._families.by_rule
        self.needs_labels, self.freezes_after = main.needs_labels, main.freezes_after
        self.needs_indices = any(rule.needs_indices for rule in rules)
        self.has_users_rule = any(map(is_users, rules))
        self.steps = self._context.steps
        self._may_read_step = any(mentions(rule, "step") for rule in rules)
        self.is_backprop = plan.assignment.is_backprop
        self.limits_weights, self._weight_limits = (
            weight_bits is not None or weight_noise != 0,
            None,
        )
        if self.limits_weights:
            self._weight_limits = WeightLimits(self._context, weight_bits, weight_noise)
        self.has_own_prediction = main.has_own_prediction() or self.limits_weights
        self.reads_loss = main.owns_pass or any(rule.tapped and rule.reads_loss for rule in rules)
        self.sums_biases_exactly, biases = bias_fraction_bits is not None, None
        if bias_fraction_bits is not None:
            biases = FixedPointBiases(plan, bias_fraction_bits, self._state)
        self.bias_sums = biases.sums if biases else {}  # in int64, from the last backward pass
        self._pass_hooks = PassHooks(self._context, self._families)
        self._freezer = Freezer(self._context)
        exact = plan.assignment.float32_rule
        self._float32 = Float32Guard(self._context, exact) if exact else None
        self._handles: list[Any] = [
            *unfused_modules,
            *self._families.install(),
            *(biases.install() if biases else []),
            *self._pass_hooks.install(),
            *self._freezer.install(),
            *(self._float32.install() if self._float32 else []),
            *(self._weight_limits.install() if self._weight_limits else []),
        ]
        if self.has_users_rule and not main.owns_pass:
            self._handles += self.steps.install(model.parameters())
        hooked = [m for m in model.modules() if m is not model and calls.has_our_hook(m)]
        self._handles += calls.show_hooks_to_compiler(hooked or [model])
        self._freeze(True)
        # No one step shows the wiring of a rule that changes with the epoch.
        self._wiring: list[Wire] | None = None
        self._wiring = None if main.freezes_after is None else self.wiring
        self._context.example = None

    @property
    def feedback(self) -> Mapping[str, Tensor]:
        """The live feedback tensors, by layer or by tap. Write to them in place."""
        self._families.follow_model()
        named = self._families.feedback.items()
        return MappingProxyType({name: link.matrix.detach() for name, link in named})

    @property
    def modules(self) -> Mapping[str, nn.Module]:
        """The live heads by tap, and what a `PassRule` gave to `network.own`, by its name."""
        self._families.follow_model()
        return MappingProxyType(self._families.modules())

    @property
    def wiring(self) -> list[Wire]:
        """Which signal each layer gets."""
        return self._wiring or describe_wiring(self.model, self._plan, self._context.seen)

    @property
    def suits_wrappers(self) -> bool:
        """Whether it makes one backward pass, as DistributedDataParallel and the like expect."""
        return not any(r.owns_pass or r.update_in_forward for r in self._families.by_rule)

    def update_in_forward_where_possible(self) -> None:
        """For a loop whose loss sees the logits alone. A user's rule has to say that it can."""
        rule = self._plan.assignment.default
        is_known = type(rule).__module__.startswith("fa_runner.") or "needs_error" in vars(
            type(rule)
        )
        is_possible = not (rule.needs_error or rule.owns_pass or self.flow.has_checkpoints)
        if is_known and is_possible and not any(tap.over_time for tap in self.taps):
            rule.update_in_forward = True

    @property
    def is_shallow(self) -> bool:
        """Whether the rule's own epochs are over, so that only the output layer learns."""
        return self._context.is_shallow

    def set_epoch(self, epoch: int) -> None:
        """Say how many epochs are complete. SoftHebb needs that before each of them."""
        self._context.epoch = epoch
        self._freeze(not self._state.paused)

    def review(self, logged: Mapping[str, float], steps: int) -> None:
        """Shows a `PassRule` an epoch's means of what it has logged. It may raise SetupError."""
        if logged and isinstance(rule := self._families.main.rule, PassRule):
            rule.review(logged, steps)

    def kfac_obstacle(self) -> str | None:
        """Why K-FAC cannot precondition these gradients, if it cannot."""
        if self.readout is None:
            return f"K-FAC needs the logits, from attach. {name_the_output(self.flow)}"
        return next(filter(None, (r.kfac_obstacle() for r in self._plan.assignment.rules())), None)

    def working_memory(self, samples: int) -> dict[str, int]:
        """The bytes that training on so many samples adds to `state_dict()`, by what they hold."""
        outputs, needs = math.prod((self.output_shape or ())[1:]), dict[str, int]()
        for rule in self._families.by_rule:
            needs |= rule.working_memory(samples, outputs, self._plan.relaying_layers(rule))
        return needs

    def reserve(self, samples: int) -> None:
        """Makes room at once for what a rule keeps of each of so many training samples."""
        if self.readout and self.output_shape:
            rows = self.readout.rows(self._context.reference.new_empty(1, *self.output_shape[1:]))
            for rule in self._families.by_rule:
                rule.reserve(samples, rows)

    def state_bytes(self) -> int:
        """Of the feedback, the heads, the inverses and the stored errors."""
        return self._families.state_bytes()

    def observer(self) -> PassObserver:
        return PassObserver(self._context)

    def weights_and_feedback(self) -> dict[Layer, tuple[Tensor, Tensor]]:
        """Each W beside the matrix that stands in its place in the backward pass."""
        return self._families.weights_and_feedback()

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Passes inside meet no hook of the rule's, and leave buffers and random streams alone."""
        with self._state.having(phase=Phase.OBSERVING), calls.untouched(self.model):
            yield

    def hidden_weights(self) -> set[Tensor]:
        """The hidden layers' weights, and the Kolen-Pollack matrices that move with them."""
        layers = (layer for layer in self.layers if layer.name not in self.output_layers)
        hidden = {layer.weight_parameters()[0] for layer in layers}
        return hidden | {matrix for matrix, weight in self.twins().items() if weight in hidden}

    def twins(self) -> dict[Tensor, Tensor]:
        """Each learned matrix that takes a weight's gradient, with that weight."""
        learned = (link for link in self._families.links if link.matrix.requires_grad)
        return {link.matrix: link.layer.weight for link in learned if link.layer}

    def tensors(self) -> list[Tensor]:
        """The feedback and the heads' tensors, as the very objects that a pass reads."""
        self._families.follow_model()
        links = (tensor for f in self._families.links for tensor in (f.matrix, *f.state.values()))
        families = self._families.by_rule.values()
        own = (t for family in families for t in (*family.tensors(), *family.rule.tensors()))
        return [*links, *own]

    def channels(self) -> list[Channel]:
        """All that the rule draws its noise from."""
        return [part for part in self._stateful(True).values() if isinstance(part, Channel)]

    @property
    def loss_scale(self) -> float | Tensor:
        """The factor on a mean loss. It counts only where the loss cannot be read."""
        stated = self._context.losses.reader.stated_scale
        return 1.0 if stated is None else stated

    @loss_scale.setter
    def loss_scale(self, scale: float | Tensor) -> None:
        self._context.losses.reader.stated_scale = scale

    def set_trainer_scale(self, scale: float | Tensor) -> None:
        """The factor that a callback's trainer puts on the loss, on top of `loss_scale`."""
        self._context.losses.reader.trainer_scale = scale

    def serve_runner(self, loss: StandardLoss | None) -> None:
        """Tells the hooks that fa-run's loop is in use, and which built-in loss it has, if any."""
        self._context.in_runner, self.loss_scale = True, 1.0
        self._context.losses.reader.declared = loss
        self.steps.remove()
        if not self._plan.assignment.default.owns_pass:
            self._pass_hooks.unseen_passes.remove()

    def set_targets(
        self, targets: Tensor, indices: Indices = None, mask: Tensor | None = None
    ) -> None:
        """Give the next training pass its targets, the samples' indices and its padding."""
        rows = None if indices is None else torch.as_tensor(indices)
        if rows is not None and len(rows) != len(targets):
            raise ValueError(f"There are {len(targets)} targets, but {len(rows)} indices.")
        if mask is not None:
            mask = torch.as_tensor(mask, device=self._context.reference.device).bool()
            if mask.ndim != 2 or len(mask) != len(targets):
                raise ValueError(
                    f"The mask must have the shape ({len(targets)}, positions), "
                    f"not {tuple(mask.shape)}."
                )
        self._state.offered = Given(torch.as_tensor(targets), rows, mask)

    def keep_targets(self, targets: Tensor, indices: Indices, mask: Tensor | None) -> None:
        """As `set_targets`, for every pass that is given none, until `drop_targets`."""
        self.set_targets(targets, indices, mask)
        self._state.standing = self._state.offered

    def drop_targets(self) -> None:
        self._state.standing = self._state.offered = NOTHING
        self.set_trainer_scale(1.0)

    def backward(
        self,
        loss_fn: LossFunction,
        x: Any,
        y: Tensor,
        indices: Indices = None,
        *,
        mask: Tensor | None = None,
        through: Callable[..., Any] | None = None,
    ) -> tuple[Any, Tensor]:
        """One training pass under any rule. It adds to each `.grad`, and returns (output, loss).

        `x` is a tensor, a tuple or a dict. `through` is a wrapper to call in the model's place,
        such as DistributedDataParallel; without one, this averages the gradients over any ranks.
        """
        state, earlier = self._state, self._state.offered
        plain = state.paused or not self._handles or self.is_shallow
        if self.freezes_after is not None and self._context.epoch is None and not plain:
            raise RuntimeError(
                f"Under {self.name} the output layer learns after epoch {self.freezes_after}. "
                "Call rule.set_epoch(epoch) before each epoch, counting from 0."
            )
        if earlier.targets is y:
            indices = earlier.indices if indices is None else indices
            mask = earlier.mask if mask is None else mask
        self.set_targets(y, indices, mask)
        state.offered = state.offered._replace(loss_fn=loss_fn)
        network = self.model if through is None else through
        train = Family.train if plain else type(self._families.main).train
        begin = self._pass_hooks.begin_without_call
        self.steps.open()
        precision = self._float32.applied() if self._float32 and not plain else nullcontext()
        try:
            with precision, self._limited_weights(trains=True):
                output, loss = train(self._families.main, calls.caller(network), x, begin)
        finally:
            state.offered = state.standing
        self.steps.close()
        if through is None and not state.probing:
            average_gradients(self.model.parameters())
        return output, loss.detach()

    def predict(self, x: Any) -> Any:
        """The model's output, unless the rule has a way of its own to predict."""
        if not self._families.main.rule.has_own_prediction():
            return calls.caller(self.model)(x)
        with self._limited_weights(trains=False):
            return self._families.main.predict(calls.caller(self.model), x)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Learned feedback and heads, which an optimizer has to step."""
        self._families.follow_model()
        return iter(self._families.parameters().values())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Passes made inside get backprop's gradient, in every layer."""
        self._freeze(False)
        first = next_serial_number()
        try:
            with self._state.having(phase=Phase.PAUSED):
                yield
        finally:
            self._context.makers.add(first)
            self._freeze(not self._state.paused)

    @contextmanager
    def probing(self, inputs: list[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """Inside, `backward` puts the gradients of `inputs` into this dict, and changes nothing."""
        state, probe = self._state, Probe(inputs)
        changed = {"probe": probe, "latest": replace(state.latest, called=Counter())}
        # Restoring the random streams gives every probe the same dropout masks.
        with (
            self.preserved(),
            state.having(**vars(state) | changed),
            torch.enable_grad(),
            calls.untouched(self.model),
        ):
            yield probe.gradients

    def preserved(self) -> AbstractContextManager[None]:
        """Whatever happens inside, the rules are afterwards as they were."""
        parts = self._stateful(with_stream=True, with_steps=True)
        return preserving(parts.values(), self._context, self._families)

    def remove(self) -> None:
        """Leave the model as it was before `attach`."""
        self._freeze(False)
        for handle in reversed(self._handles):
            handle.remove()
        self._handles = []

    def synchronize(self) -> None:
        """In a distributed run, call this on every rank after each epoch. F3 needs it."""
        for rule in self._families.by_rule:
            rule.synchronize()

    def state_dict(self) -> dict[str, Tensor]:
        with_steps = self._may_read_step or self.steps.reads > 0
        parts = self._stateful(self._context.stream.draws > 0, with_steps).items()
        return {f"{name}/{k}": v for name, part in parts for k, v in part.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        parts = self._stateful("generator/draws" in state, f"{_STEPS}/taken" in state)
        own = {
            f"{name}/{k}": v for name, part in parts.items() for k, v in part.state_dict().items()
        }
        if differing := sorted(set(state) ^ set(own)):
            raise SetupError(
                f"The state is of another rule, model or taps=[...]: {listing(differing)} differ."
            )
        self._context.stream.draws = 0
        for name, part in parts.items():
            part.load_state_dict({key: state[f"{name}/{key}"] for key in part.state_dict()})

    def __repr__(self) -> str:
        rows = (f"  {wire.layer} ({wire.kind}): {wire.signal}" for wire in self.wiring)
        return "\n".join(itertools.chain([f"{self.name} on {type(self.model).__name__}"], rows))

    def _stateful(self, with_stream: bool, with_steps: bool = False) -> dict[str, Stateful]:
        stream = {"generator": self._context.stream} if with_stream else {}
        noise = {"weights": self._weight_limits.channel} if self._weight_limits else {}
        steps = {_STEPS: self.steps} if with_steps else {}
        return {**self._families.stateful(), **stream, **noise, **steps}

    def _limited_weights(self, trains: bool) -> AbstractContextManager[None]:
        limits = self._weight_limits
        return limits.applied(trains) if limits and self._handles else nullcontext()

    def _freeze(self, frozen: bool) -> None:
        if self._handles:
            self._freezer.hold(frozen)


def require_attached(rule: object, taker: str) -> None:
    if not isinstance(rule, AttachedRule):
        raise SetupError(
            f"{taker} takes what attach returns, not a {type(rule).__name__}. "
            'For backprop, give it fa_runner.attach(model, "BP", example=x).'
        )
