"""A rule at work on a model: the object that `attach` returns."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fa_runner.errors import SetupError
from fa_runner.hooks.context import Context, Family
from fa_runner.hooks.division import Division
from fa_runner.hooks.families.registry import Families
from fa_runner.hooks.fixed_point import FixedPointBiases
from fa_runner.hooks.float32 import Float32Guard
from fa_runner.hooks.freezing import Freezer
from fa_runner.hooks.in_place import InPlaceStep
from fa_runner.hooks.loop_link import Indices, LoopLink
from fa_runner.hooks.observer import PassObserver
from fa_runner.hooks.pass_hooks import PassHooks
from fa_runner.hooks.rule_state import RuleState
from fa_runner.hooks.stage import Stage
from fa_runner.hooks.state import ALIGNMENT, BACKWARD, LossFunction, Phase
from fa_runner.hooks.traits import Traits
from fa_runner.hooks.weight_limits import WeightLimits
from fa_runner.layers import calls, misfits
from fa_runner.layers.fused.unfuse import UnfusedForward
from fa_runner.planning.plan import Plan
from fa_runner.planning.wiring import Wire, describe_wiring
from fa_runner.ranks import average_gradients
from fa_runner.torch_compat import next_serial_number


class AttachedRule:
    """Trains and predicts under a rule. Its methods are those of docs/python.md.

    The rest of the package reaches the hooks through five parts, which may change: `plan` is what
    the dry run has found, and `traits`, `state`, `passes` and `loop` each have a module.
    """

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
        main = plan.assignment.default
        context = Context(model, plan, example, seed)
        self.model = model
        self.name = main.name
        self.plan = plan
        self.logged = context.logged
        self._context = context
        self._state = context.state
        self._takes_tensors = any(True for _ in calls.tensors_in(example))
        self._families = Families(context)
        self._weight_limits = None
        if weight_bits is not None or weight_noise != 0:
            self._weight_limits = WeightLimits(context, weight_bits, weight_noise)
        biases = None
        if bias_fraction_bits is not None:
            biases = FixedPointBiases(plan, bias_fraction_bits, self._state)
        self.bias_sums = biases.sums if biases else {}  # in int64, from the last backward pass
        self._pass_hooks = PassHooks(context, self._families)
        self._freezer = Freezer(context)
        exact = plan.assignment.float32_rule
        self._float32 = Float32Guard(context, exact) if exact else None

        self.traits = Traits(
            plan,
            self._families.by_rule,
            limits_weights=self._weight_limits is not None,
            sums_biases_exactly=biases is not None,
        )
        weight_channel = self._weight_limits.channel if self._weight_limits else None
        self.state = RuleState(context, self._families, weight_channel)
        self.passes = PassObserver(context, self.state)
        self.loop = LoopLink(context, self._pass_hooks.unseen_passes)

        self._handles: list[Any] = [
            *unfused_modules,
            *self._families.install(),
            *(biases.install() if biases else []),
            *self._pass_hooks.install(),
            *self._freezer.install(),
            *(self._float32.install() if self._float32 else []),
            *(self._weight_limits.install() if self._weight_limits else []),
        ]
        if self.traits.has_users_rule and not main.owns_pass:
            self._handles += self._context.steps.install(model.parameters())
        hooked = [m for m in model.modules() if m is not model and calls.has_our_hook(m)]
        self._handles += calls.show_hooks_to_compiler(hooked or [model])
        self._freeze(True)
        # Cache the wiring: SoftHebb trains different layers in different epochs.
        self._wiring: list[Wire] | None = None
        if main.freezes_after is not None:
            self._wiring = self.wiring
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
        return self._wiring or describe_wiring(self.model, self.plan, self._context.seen)

    def set_epoch(self, epoch: int) -> None:
        """Say how many epochs are complete. SoftHebb needs that before each of them."""
        self._context.epoch = epoch
        self._freeze(not self._state.paused)

    @property
    def loss_scale(self) -> float | Tensor:
        """The factor on a mean loss. It counts only where the loss cannot be read."""
        stated = self._context.losses.reader.stated_scale
        return 1.0 if stated is None else stated

    @loss_scale.setter
    def loss_scale(self, scale: float | Tensor) -> None:
        self._context.losses.reader.stated_scale = scale

    def set_targets(
        self, targets: Tensor, indices: Indices = None, mask: Tensor | None = None
    ) -> None:
        """Give the next training pass its targets, the samples' indices and its padding."""
        self.loop.set_targets(targets, indices, mask)

    def backward(
        self,
        loss_fn: LossFunction,
        x: Any,
        y: Tensor,
        indices: Indices = None,
        *,
        mask: Tensor | None = None,
        through: Callable[..., Any] | None = None,
        optimizer: Optimizer | None = None,
    ) -> tuple[Any, Tensor]:
        """One training pass under any rule. It adds to each `.grad`, and returns (output, loss).

        `x` is a tensor, a tuple or a dict. `through` is a wrapper to call in the model's place,
        such as DistributedDataParallel; without one, this averages the gradients over any ranks.
        With an `optimizer` it also takes that one's step, and leaves no `.grad`.
        """
        state = self._state
        earlier = state.next_targets
        freezes_after = self.traits.freezes_after
        plain = state.paused or not self._handles or self._context.is_shallow
        if freezes_after is not None and self._context.epoch is None and not plain:
            raise RuntimeError(
                f"Under {self.name} the output layer learns after epoch {freezes_after}. "
                "Call rule.set_epoch(epoch) before each epoch, counting from 0."
            )
        step = InPlaceStep(optimizer) if optimizer and not state.probing else None
        if self.loop.awaits(y):
            indices = earlier.indices if indices is None else indices
            mask = earlier.mask if mask is None else mask
        self.set_targets(y, indices, mask)
        advice = BACKWARD if state.probe is None else ALIGNMENT
        state.next_targets = state.next_targets._replace(loss_fn=loss_fn, advice=advice)
        network = self._network if through is None else through
        train = Family.train if plain else type(self._families.main).train
        begin = self._pass_hooks.begin_without_call
        self._context.steps.open()
        precision = self._float32.applied() if self._float32 and not plain else nullcontext()
        state.in_place = step if self.traits.steps_in_place else None
        try:
            with precision, self._limited_weights(trains=True):
                output, loss = train(self._families.main, calls.caller(network), x, begin)
        except Exception as error:
            _require_loss_function(loss_fn)
            self._explain(x, error)
            raise
        finally:
            state.next_targets = state.default_targets
            state.in_place = None
        self._context.steps.close()
        if through is None and not state.probing:
            average_gradients(self.model.parameters())
        if step:
            step.step_the_rest()
        return output, loss.detach()

    def predict(self, x: Any) -> Any:
        """The model's output, unless the rule has a way of its own to predict."""
        try:
            if not self._families.main.rule.has_own_prediction():
                return calls.caller(self._network)(x)
            with self._limited_weights(trains=False):
                return self._families.main.predict(calls.caller(self.model), x)
        except Exception as error:
            self._explain(x, error)
            raise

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

    def remove(self) -> None:
        """Leave the model as it was before `attach`."""
        self._freeze(False)
        if self._context.stage:
            self._context.stage.remove()
        for handle in reversed(self._handles):
            handle.remove()
        self._handles = []

    def synchronize(self) -> None:
        """In a distributed run, call this on every rank after each epoch. F3 needs it."""
        for rule in self._families.by_rule:
            rule.synchronize()

    def state_dict(self) -> dict[str, Tensor]:
        return self.state.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.state.load_state_dict(state)

    def __repr__(self) -> str:
        rows = (f"  {wire.layer} ({wire.kind}): {wire.signal}" for wire in self.wiring)
        return "\n".join(itertools.chain([f"{self.name} on {type(self.model).__name__}"], rows))

    def new_stage(self, division: Division, parts: range) -> Stage:
        """For fa-run's pipeline. Once it is entered, this process computes only those parts."""
        return Stage(self._context, self._families, division, parts)

    @property
    def _network(self) -> Callable[..., Any]:
        return self._context.stage or self.model

    def _explain(self, x: Any, error: Exception) -> None:
        """After a pass has failed. What is only a likely cause becomes a note on its error."""
        if self._takes_tensors and next(calls.tensors_in(x), None) is None:
            raise SetupError(
                f"The input x is {misfits.kind_of(x)} and holds no tensor. "
                f"{misfits.as_tensor(x, 'x')}"
            ) from error
        if isinstance(error, SetupError):
            return
        if advice := misfits.advice_on(self.model, x, "x", error):
            error.add_note(advice)
        elif "only for scalar outputs" in str(error):
            error.add_note("loss_fn has to give one number, such as the mean over the batch.")

    def _limited_weights(self, trains: bool) -> AbstractContextManager[None]:
        limits = self._weight_limits
        return limits.applied(trains) if limits and self._handles else nullcontext()

    def _freeze(self, frozen: bool) -> None:
        if self._handles:
            self._freezer.hold(frozen)


def _require_loss_function(loss_fn: object) -> None:
    if isinstance(loss_fn, type) and issubclass(loss_fn, nn.Module):
        raise SetupError(f"loss_fn is a class. Give an instance, as in {loss_fn.__name__}().")
    if not callable(loss_fn):
        raise SetupError(
            f"loss_fn is {misfits.kind_of(loss_fn)}. Give a function of the output and the "
            "targets, such as nn.CrossEntropyLoss()."
        )


def require_attached(rule: object, taker: str) -> None:
    if not isinstance(rule, AttachedRule):
        raise SetupError(
            f"{taker} takes what attach returns, not a {type(rule).__name__}. "
            'For backprop, give it fa_runner.attach(model, "BP", example=x).'
        )
