"""K-FAC (Martens and Grosse 2015) for any rule."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_runner.errors import SetupError, require_choice
from fa_runner.hooks.attached import AttachedRule, require_attached
from fa_runner.hooks.loss.fit import KINDS
from fa_runner.kfac.collector import Collector
from fa_runner.kfac.structure import find_structure
from fa_runner.ranks import world_size


class KFAC:
    """Call `step()` between `loss.backward()` and `optimizer.step()`: it rewrites each `.grad`.

    `loss` names the kind of a loss that cannot be read. docs/kfac.md explains the other options.
    """

    def __init__(
        self,
        rule: AttachedRule,
        *,
        loss: str | None = None,
        fisher: str = "sampled",
        factors: str = "both",
        damping: float = 2.0,
        decay: float = 0.9,
        factor_every: int = 10,
        inverse_every: int = 50,
        warm_start: int = 10,
        step_control: str = "norm",
        max_kl: float = 0.3,
        max_forward_block: int = 1024,
        max_backward_block: int = 256,
        memory_limit_mb: float = 2048,
        diagonal: Sequence[str] = (),
        from_activations: bool = False,
        seed: int = 0,
    ) -> None:
        require_attached(rule, "KFAC")
        if loss is not None:
            require_choice("loss", loss, KINDS)
        require_choice("fisher", fisher, ("sampled", "empirical", "exact"))
        require_choice("factors", factors, ("both", "forward", "backward"))
        require_choice("step_control", step_control, ("kl", "norm", "none"))
        if not (damping >= 0 and 0 <= decay < 1 and max_kl > 0):
            raise SetupError("K-FAC needs damping ≥ 0, 0 ≤ decay < 1 and max_kl > 0.")
        if min(factor_every, inverse_every, max_forward_block, max_backward_block) < 1:
            raise SetupError("K-FAC's intervals and block sizes must be 1 or more.")
        if obstacle := rule.traits.kfac_obstacle():
            raise SetupError(obstacle)
        assert rule.plan.readout is not None
        if loss == "ce" and rule.plan.readout.outputs == 1:
            raise SetupError("One output has no softmax. Give K-FAC loss='bce' or loss='mse'.")
        self._damping = damping
        self._decay = decay
        self._warm_start = warm_start
        self._factor_every = factor_every
        self._inverse_every = inverse_every
        self._step_control = step_control
        self._max_kl = max_kl
        self._steps = 0
        self._find_structure = partial(
            find_structure,
            rule.model,
            rule.plan.flow,
            blocks=(
                0 if factors == "backward" else max_forward_block,
                0 if factors == "forward" else max_backward_block,
            ),
            memory_limit_mb=memory_limit_mb,
            diagonal=[diagonal] if isinstance(diagonal, str) else diagonal,
        )
        self._untracked = [(n, p) for n, p in rule.model.named_parameters() if not p.requires_grad]
        self._tracked = [p for p in rule.model.parameters() if p.requires_grad]
        self._make_collector = partial(
            Collector,
            rule,
            rule.plan.readout,
            loss=loss,
            fisher=fisher,
            seed=seed,
            # Other ranks' samples, and a fixed-point sum, are in the gradient but not in a and δ.
            keep_parts=from_activations
            and world_size() == 1
            and not rule.traits.sums_biases_exactly,
        )
        self._structure = self._find_structure()
        self._collector = self._make_collector(self._structure)

    @property
    def structure(self) -> dict[str, str]:
        """The approximation that each layer or lone parameter gets."""
        return self._structure.describe()

    @property
    def held_bytes(self) -> int:
        """Of the factors, their inverses, and a step's sums."""
        return round(self._structure.megabytes() * 2**20)

    @torch.no_grad()
    def step(self) -> None:
        for name, parameter in self._untracked:
            if parameter.requires_grad:
                raise RuntimeError(f"'{name}' was frozen when this KFAC was made. Make a new one.")
        self._update_curvature()
        gradients: dict[Tensor, Tensor] = {p: p.grad for p in self._tracked if p.grad is not None}
        parts = self._collector.end_step()
        updates: dict[Tensor, Tensor] = {}
        for block in self._structure.kronecker:
            if len(parts.get(block, ())) == 1:
                updates |= block.precondition_parts(*parts[block][0])
            else:
                updates |= block.precondition(gradients)
        for diagonal in self._structure.diagonal:
            updates |= diagonal.precondition(gradients)
        if updates:
            self._write(gradients, updates)
        self._steps += 1
        self._schedule()

    @torch.no_grad()
    def precondition(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The curvature's inverse times these gradients, by parameter, with no step control."""
        updates: dict[Tensor, Tensor] = {}
        for kronecker in self._structure.kronecker:
            updates |= kronecker.precondition(gradients)
        for diagonal in self._structure.diagonal:
            updates |= diagonal.precondition(gradients)
        return updates

    def remove(self) -> None:
        self._collector.remove()

    def state_dict(self) -> dict[str, Any]:
        moments = [moment.state_dict() for moment in self._structure.moments()]
        return {"steps": self._steps, "draws": self._collector.draws, "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state["moments"]
        if not self._structure.fits(saved):
            # A state of version 0.1.0 may have a diagonal where there are factors today.
            coarser = self._find_structure(native_only=True)
            if not coarser.fits(saved):
                raise SetupError(
                    "The saved K-FAC state is of another model or other options. "
                    "Make the KFAC as it was when the state was saved."
                )
            self._collector.remove()
            self._structure = coarser
            self._collector = self._make_collector(coarser)
        for moment, part in zip(self._structure.moments(), saved, strict=True):
            moment.load_state_dict(part)
        self._steps = state["steps"]
        self._collector.draws = state["draws"]
        self._schedule()

    def __repr__(self) -> str:
        rows = [f"  {name}: {block}" for name, block in self.structure.items()]
        return "\n".join([f"K-FAC, {self._structure.megabytes():.1f} MB", *rows])

    def _schedule(self) -> None:
        early = self._steps < self._warm_start
        self._collector.collecting = early or self._steps % self._factor_every == 0

    def _update_curvature(self) -> None:
        moments = self._structure.moments()
        if self._collector.collecting:
            if not self._collector.has_pass:
                raise RuntimeError(
                    "KFAC.step() needs a pass in training mode, and its backward pass, before it."
                )
            for moment in moments:
                moment.commit(self._decay, may_overflow=self._collector.may_overflow)
        # At first the factors change quickly, so the gaps between inversions double.
        doubling = self._steps < self._inverse_every and self._steps & (self._steps - 1) == 0
        due = self._steps % self._inverse_every == 0 or (doubling and self._warm_start > 0)
        for moment in moments:
            if due or moment.inverse is None:
                moment.invert(self._damping)

    def _write(self, gradients: dict[Tensor, Tensor], updates: dict[Tensor, Tensor]) -> None:
        scale: dict[Tensor, Tensor | float] = dict.fromkeys(updates, 1.0)
        if self._step_control == "kl":
            # Half of gᵀF⁻¹g is the KL divergence that a step of rate 1 would cause.
            kl = (
                torch.stack([(gradients[p] * update).sum() for p, update in updates.items()]).sum()
                / 2
            )
            scale = dict.fromkeys(updates, (self._max_kl / kl.abs()).sqrt().clamp(max=1))
        elif self._step_control == "norm":
            for p, update in updates.items():
                scale[p] = gradients[p].norm() / update.norm().clamp(
                    min=torch.finfo(update.dtype).tiny
                )
        for parameter, update in updates.items():
            torch.mul(update, scale[parameter], out=gradients[parameter])
