"""A rule at work on a model: the handle that `attach` returns."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, listing
from fa_runner.hooks.circuit import Circuit
from fa_runner.hooks.fixed_point import FixedPointBiases
from fa_runner.hooks.guards import Guards
from fa_runner.hooks.learned import LearnedFeedback
from fa_runner.hooks.passes import PassState
from fa_runner.layers.exposed import ExposedForward
from fa_runner.planning.plan import Plan
from fa_runner.planning.wiring_table import Wire, describe_wiring


class AttachedRule:
    """`model`, `plan`, `circuit` and `passes` serve the rest of this package, and may change."""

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
        self.passes = PassState()
        self.circuit = Circuit(model, plan, self.passes, seed)
        self._guards = Guards(model, plan, [*self.circuit.cuts, *self.circuit.layerwise])
        learned = [link for link in self.circuit.links if isinstance(link.matrix, nn.Parameter)]
        self._learned = LearnedFeedback(learned, list(model.parameters())) if learned else None
        self.sums_biases_exactly = bias_fraction_bits is not None
        self._biases = None
        if bias_fraction_bits is not None:
            self._biases = FixedPointBiases(plan.layers, bias_fraction_bits, self.passes)

        self._handles: list[Any] = [
            *exposures,
            model.register_forward_pre_hook(self._begin_pass, prepend=True),
            *self.circuit.install(model),
            *(self._learned.install() if self._learned else []),
            *(self._biases.install() if self._biases else []),
            model.register_forward_hook(self._end_pass, always_call=True),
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
    def bias_sums(self) -> Mapping[str, Tensor]:
        """With `bias_fraction_bits`, each layer's int64 sum from the last backward pass."""
        return self._biases.sums if self._biases else {}

    @property
    def loss_scale(self) -> float | Tensor:
        """The factor on the loss, for the rules whose signal does not scale with it."""
        return self.passes.loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float | Tensor) -> None:
        self.passes.loss_scale = scale

    def set_targets(
        self, targets: Tensor, *, indices: Tensor | Sequence[int] | None = None
    ) -> None:
        """Give the labels or targets of the next training pass, and the samples' indices."""
        rows = None if indices is None else torch.as_tensor(indices)
        if rows is not None and len(rows) != len(targets):
            raise ValueError(f"There are {len(targets)} targets, but {len(rows)} indices.")
        self.passes.offered = (torch.as_tensor(targets), rows)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Learned feedback, which an optimizer has to step."""
        self.circuit.follow_model()
        return (f.matrix for f in self.circuit.links if isinstance(f.matrix, nn.Parameter))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Passes made inside get backprop's gradient, in every layer."""
        was_paused, self.passes.paused = self.passes.paused, True
        self._freeze(False)
        try:
            yield
        finally:
            self.passes.paused = was_paused
            self._freeze(not was_paused)

    def remove(self) -> None:
        """Leave the model as it was before `attach`."""
        self._freeze(False)
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def synchronize(self) -> None:
        """In a distributed run, call this on every rank after each epoch. F3 needs it."""
        for path in self.circuit.direct:
            path.rule.synchronize()

    def state_dict(self) -> dict[str, Tensor]:
        parts = self._stateful().items()
        return {f"{name}/{k}": v for name, part in parts for k, v in part.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if differing := sorted(set(state) ^ set(self.state_dict())):
            raise SetupError(f"The state is of another rule or model: {listing(differing)} differ.")
        for name, part in self._stateful().items():
            part.load_state_dict({key: state[f"{name}/{key}"] for key in part.state_dict()})

    def __repr__(self) -> str:
        rows = (f"  {wire.layer} ({wire.kind}): {wire.signal}" for wire in self.wiring)
        return "\n".join(itertools.chain([f"{self.name} on {type(self.model).__name__}"], rows))

    def _stateful(self) -> dict[str, Any]:
        rules = {f"rule {index}": path.rule for index, path in enumerate(self.circuit.direct)}
        return {**{link.name: link for link in self.circuit.links}, **rules}

    def _freeze(self, frozen: bool) -> None:
        if self._handles:
            for parameter in self.plan.frozen:
                parameter.requires_grad_(not frozen)

    def _begin_pass(self, module: nn.Module, args: Any) -> None:
        passes = self.passes
        if not passes.active:
            return
        if module is not self.model:
            raise RuntimeError("nn.DataParallel is not supported. Use DistributedDataParallel.")
        if not torch.compiler.is_compiling():
            self._guards.begin_pass()
        passes.open, passes.training = True, module.training
        passes.taken, passes.offered = passes.offered, None
        self.circuit.begin_pass()
        if self._learned and not passes.probing:
            self._learned.begin_pass()

    def _end_pass(self, module: nn.Module, args: Any, output: Any) -> None:
        was_open, self.passes.open = self.passes.open, False
        if was_open and not torch.compiler.is_compiling():
            self._guards.end_pass(output)
