"""A rule at work on a model: the handle that `attach` returns."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, listing
from fa_runner.hooks.boundary import Boundary
from fa_runner.hooks.circuit import Circuit
from fa_runner.hooks.fixed_point import FixedPointBiases
from fa_runner.hooks.loss.reader import StandardLoss
from fa_runner.hooks.passes import NOTHING, Given, LossFunction, PassState, Probe
from fa_runner.hooks.path import Board, Path
from fa_runner.layers import calls
from fa_runner.layers.exposed import ExposedForward
from fa_runner.planning.plan import Plan
from fa_runner.planning.wiring_table import Wire, describe_wiring
from fa_runner.ranks import average_gradients
from fa_runner.store.migrate import migrated_rule_state
from fa_runner.torch_compat import next_serial_number

Indices = Tensor | Sequence[int] | None


class AttachedRule:
    """What docs/python.md does not name serves the rest of this package, and may change."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        exposures: list[ExposedForward],
        *,
        seed: int,
        bias_fraction_bits: int | None,
    ) -> None:
        self.model, self.plan = model, plan
        self.name = plan.assignment.default.name
        self._state = PassState()
        self.board = Board(model, plan, self._state, seed)
        self.circuit = Circuit(self.board)
        self.sums_biases_exactly = bias_fraction_bits is not None
        self._biases = None
        if bias_fraction_bits is not None:
            self._biases = FixedPointBiases(plan, bias_fraction_bits, self._state)
        self._boundary = Boundary(self.board, self.circuit)
        self._handles: list[Any] = [
            *exposures,
            *self.circuit.install(),
            *(self._biases.install() if self._biases else []),
            *self._boundary.install(),
        ]
        for parameter in plan.frozen:
            parameter.grad = None
        self._freeze(True)

    @property
    def feedback(self) -> Mapping[str, Tensor]:
        """The live feedback tensors, by layer or by tap. Write to them in place."""
        self.circuit.follow_model()
        named = self.circuit.feedback.items()
        return MappingProxyType({name: link.matrix.detach() for name, link in named})

    @property
    def wiring(self) -> list[Wire]:
        """Which signal each layer gets."""
        return describe_wiring(self.model, self.plan)

    @property
    def output_shape(self) -> tuple[int, ...] | None:
        """For the example. None unless the model returns one tensor."""
        return self.plan.flow.output_shape

    @property
    def output_layers(self) -> list[str]:
        return self.plan.output_layers

    @property
    def has_unreached_layers(self) -> bool:
        return self.plan.flow.may_skip or len(self.plan.layers) > len(self.plan.flow.called)

    @property
    def has_own_prediction(self) -> bool:
        return self.plan.assignment.default.has_own_prediction()

    @property
    def suits_wrappers(self) -> bool:
        """Whether all gradients come from one backward pass, as DistributedDataParallel needs."""
        return not any(rule.owns_pass or rule.update_in_forward for rule in self.circuit.paths)

    def needed_modules(self) -> set[str] | None:
        """Those that every pass has to reach. None if it has to start from the input."""
        if self.plan.assignment.default.owns_pass:
            return None
        return {tap.port.module for tap in self.plan.taps}

    def hidden_weights(self) -> set[Tensor]:
        """With their Kolen-Pollack twins, which an optimizer has to treat exactly alike."""
        layers = (layer for layer in self.plan.layers if layer.name not in self.output_layers)
        hidden = {layer.weight_parameters()[0] for layer in layers}
        return hidden | {matrix for matrix, weight in self.twins().items() if weight in hidden}

    def twins(self) -> dict[Tensor, Tensor]:
        """Each learned matrix that takes a weight's gradient, with that weight."""
        learned = (link for link in self.circuit.links if link.matrix.requires_grad)
        return {link.matrix: link.layer.weight for link in learned if link.layer}

    def tensors(self) -> list[Tensor]:
        """The feedback and the heads: the very objects that a pass reads."""
        self.circuit.follow_model()
        links = (tensor for f in self.circuit.links for tensor in (f.matrix, *f.state.values()))
        return [
            *links,
            *(tensor for path in self.circuit.paths.values() for tensor in path.tensors()),
        ]

    @property
    def bias_sums(self) -> Mapping[str, Tensor]:
        """With `bias_fraction_bits`, each layer's int64 sum from the last backward pass."""
        return self._biases.sums if self._biases else {}

    @property
    def loss_scale(self) -> float | Tensor:
        """The factor on a mean loss. It counts only where the loss cannot be read."""
        stated = self.board.losses.reader.stated_scale
        return 1.0 if stated is None else stated

    @loss_scale.setter
    def loss_scale(self, scale: float | Tensor) -> None:
        self.board.losses.reader.stated_scale = scale

    def set_trainer_scale(self, scale: float | Tensor) -> None:
        """The factor that a callback's trainer puts on the loss, on top of `loss_scale`."""
        self.board.losses.reader.trainer_scale = scale

    def serve_runner(self, loss: StandardLoss | None) -> None:
        """In fa-run the loss is a mean that sees only the logits. A built-in one is not read."""
        self._state.in_runner, self.loss_scale = True, 1.0
        self.board.losses.reader.declared = loss
        if not self.plan.assignment.default.owns_pass:
            self._boundary.unseen_passes.remove()

    def set_targets(
        self, targets: Tensor, indices: Indices = None, mask: Tensor | None = None
    ) -> None:
        """Give the next training pass its targets, the samples' indices and its padding."""
        rows = None if indices is None else torch.as_tensor(indices)
        if rows is not None and len(rows) != len(targets):
            raise ValueError(f"There are {len(targets)} targets, but {len(rows)} indices.")
        if mask is not None:
            mask = torch.as_tensor(mask, device=self.board.reference.device).bool()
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
        if earlier.targets is y:
            indices = earlier.indices if indices is None else indices
            mask = earlier.mask if mask is None else mask
        self.set_targets(y, indices, mask)
        state.offered = state.offered._replace(loss_fn=loss_fn)
        network = self.model if through is None else through
        plain = state.paused or not self._handles
        train = Path.train if plain else type(self.circuit.main).train
        try:
            output, loss = train(self.circuit.main, calls.caller(network), x)
        finally:
            state.offered = state.standing
        if through is None and not state.probing:
            average_gradients(self.model.parameters())
        return output, loss.detach()

    def predict(self, x: Any) -> Any:
        """The model's output, unless the rule has a way of its own to predict."""
        return self.circuit.main.predict(calls.caller(self.model), x)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Learned feedback and heads, which an optimizer has to step."""
        self.circuit.follow_model()
        return iter(self.circuit.parameters().values())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Passes made inside get backprop's gradient, in every layer."""
        self._freeze(False)
        first = next_serial_number()
        try:
            with self._state.having(paused=True):
                yield
        finally:
            self._state.makers.add(first)
            self._freeze(not self._state.paused)

    @contextmanager
    def probing(self, inputs: list[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """Inside, `backward` puts the gradients of `inputs` into this dict, and changes nothing."""
        state, saved = self._state, {key: v.clone() for key, v in self.state_dict().items()}
        probe = Probe(inputs)
        try:
            changed = {"probing": True, "probe": probe}
            # Restoring the random streams gives every probe the same dropout masks.
            with (
                state.having(**vars(state) | changed),
                torch.enable_grad(),
                calls.untouched(self.model),
            ):
                yield probe.gradients
        finally:
            self.load_state_dict(saved)

    def remove(self) -> None:
        """Leave the model as it was before `attach`."""
        self._freeze(False)
        for handle in reversed(self._handles):
            handle.remove()
        self._handles = []

    def synchronize(self) -> None:
        """In a distributed run, call this on every rank after each epoch. F3 needs it."""
        for rule in self.circuit.paths:
            rule.synchronize()

    def state_dict(self) -> dict[str, Tensor]:
        parts = self.circuit.stateful().items()
        return {f"{name}/{k}": v for name, part in parts for k, v in part.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        state = migrated_rule_state(state, self.state_dict())
        if differing := sorted(set(state) ^ set(self.state_dict())):
            raise SetupError(
                f"The state is of another rule, model or taps=[...]: {listing(differing)} differ."
            )
        for name, part in self.circuit.stateful().items():
            part.load_state_dict({key: state[f"{name}/{key}"] for key in part.state_dict()})

    def __repr__(self) -> str:
        rows = (f"  {wire.layer} ({wire.kind}): {wire.signal}" for wire in self.wiring)
        return "\n".join(itertools.chain([f"{self.name} on {type(self.model).__name__}"], rows))

    def _freeze(self, frozen: bool) -> None:
        if self._handles:
            for parameter in self.plan.frozen:
                parameter.requires_grad_(not frozen)


def require_attached(rule: object, taker: str) -> None:
    if not isinstance(rule, AttachedRule):
        raise SetupError(
            f"{taker} takes what attach returns, not a {type(rule).__name__}. "
            'For backprop, give it fa_runner.attach(model, "BP", example=x).'
        )
