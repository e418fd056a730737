"""The hooks that feed K-FAC's factors from a training pass.

The forward pass only notes each layer's input. The factors are filled when the error reaches the
logits, because only then is the loss known: its kind, and the weight that it gives each row.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.loss.loop_loss import LoopLoss, nonzero
from fa_runner.kfac.blocks import KroneckerBlock
from fa_runner.kfac.structure import Structure
from fa_runner.layers.base import Layer, Listener, MatrixLayer, Watcher
from fa_runner.layers.calls import map_first_output, without_autocast
from fa_runner.planning.readout import Readout
from fa_runner.ranks import rank
from fa_runner.streams import stream
from fa_runner.torch_compat import in_backward

_SET_LOSS = "give K-FAC loss='ce', 'bce' or 'mse' (fa-run: +preconditioner.loss=ce)"


class _Use(NamedTuple):
    layer: MatrixLayer
    inputs: Tensor
    shape: torch.Size  # of the output
    call: int  # how many calls of the layer came before it in the pass


@dataclass
class _Pass:
    uses: list[_Use] = field(default_factory=list)
    is_read: bool = False
    mask: Tensor | None = None
    is_even: bool = True  # all rows that count have one weight, and the mask covers the others
    shares: Tensor | None = None  # each output row's weight over the mean one
    per_example: float | Tensor = 1.0  # one over that mean weight
    mass: float | Tensor = 1.0  # what a row counts for, beside those of the step's other passes


class Collector:
    """Fills the factors. Its errors take the rule's own way back, with no weight transport."""

    def __init__(
        self,
        rule: AttachedRule,
        readout: Readout,
        structure: Structure,
        *,
        loss: str | None,
        fisher: str,
        seed: int,
        keep_parts: bool,
    ) -> None:
        self.collecting = True
        self.draws = 0
        self.parts: dict[KroneckerBlock, list[tuple[Tensor, Tensor]]] = {}
        self.has_pass = False  # in this step
        self.may_overflow: bool | Tensor = False  # a GradScaler may be at work in this step
        self._passes = rule.passes
        self._readout = readout
        self._structure = structure
        self._loss = loss
        self._fisher = fisher
        self._seed = seed
        self._keep_parts = keep_parts
        self._sampling = False
        self._pass = self._in_backward = _Pass()
        self._calls: Counter[Layer] = Counter()  # in this pass
        self._uses: Counter[KroneckerBlock] = Counter()  # in this step
        self._blocks: dict[Layer, list[KroneckerBlock]] = {}
        for block in structure.kronecker:
            for layer in block.layers:
                self._blocks.setdefault(layer, []).append(block)
        self._watcher = Watcher(list(self._blocks), self._at_layer)
        last = rule.model.get_submodule(readout.module)
        self._handles = [
            rule.model.register_forward_pre_hook(self._begin_pass),
            last.register_forward_hook(self._at_readout),
            *(
                block.parameter.register_hook(partial(self._at_gradient, block))
                for block in (structure.diagonal if fisher == "empirical" else ())
            ),
        ]

    def remove(self) -> None:
        for handle in (self._watcher, *self._handles):
            handle.remove()

    def end_step(self) -> dict[KroneckerBlock, list[tuple[Tensor, Tensor]]]:
        """The input and δ of each block whose gradient is the product of just those two."""
        whole = {block: parts for block, parts in self.parts.items() if self._uses[block] == 1}
        self.parts = {}
        self._uses = Counter()
        self._in_backward = _Pass()
        self.has_pass = self.may_overflow = False
        return whole

    @torch.compiler.disable
    def _begin_pass(self, module: nn.Module, args: Any) -> None:
        if self.collecting:
            self._pass = _Pass()
            self._calls = Counter()

    def _at_layer(self, layer: Layer, inputs: Tensor, output: Tensor) -> Listener | None:
        assert isinstance(layer, MatrixLayer)
        if not self._passes.is_training:
            return None
        rows = output.numel() // output.shape[layer.channel_axis]
        blocks = self._blocks[layer]
        use = _Use(layer, inputs, output.shape, self._calls[layer])
        kept = [b for b in blocks if self._keep_parts and b.parts_are_cheaper(rows)]
        self._uses.update(blocks if not in_backward() else ())
        if self.collecting and not in_backward():
            self._calls[layer] += 1
            self._pass.uses.append(use)
        return partial(self._at_delta, self._pass, use, kept) if kept or self.collecting else None

    def _at_delta(self, seen: _Pass, use: _Use, kept: list[KroneckerBlock], delta: Tensor) -> None:
        is_real = not (self._sampling or self._passes.is_measuring)
        if seen.is_read and (self._sampling or (is_real and self._takes_real_errors)):
            # δ has its row's weight once, so that its square would have it twice.
            shares = None if seen.is_even else self._shares_at(use, seen, by_position=True)
            own = delta if shares is None else delta * torch.where(shares > 0, shares.rsqrt(), 1)
            for block in self._blocks[use.layer]:
                block.backward.add(use.layer.output_rows(own), seen.per_example**2 * seen.mass)
        if is_real:
            for block in kept:
                self.parts.setdefault(block, []).append((use.inputs, delta))

    @property
    def _takes_real_errors(self) -> bool:
        return self.collecting and self._fisher == "empirical"

    def _at_gradient(self, block: Any, gradient: Tensor) -> None:
        seen = self._in_backward
        if seen.is_read and self._takes_real_errors and not self._passes.is_measuring:
            block.add(gradient, seen.per_example**2 * seen.mass)

    @torch.compiler.disable
    def _at_readout(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not (self._passes.is_training and self.collecting):
            return output

        def watched(logits: Tensor) -> Tensor:
            listener = partial(self._collect, self._pass, logits)
            return self._passes.on_error(logits, listener) if logits.requires_grad else logits

        return map_first_output(output, watched)

    def _collect(self, seen: _Pass, logits: Tensor, loss: LoopLoss) -> None:
        if seen.is_read or not self.collecting:
            return
        kind = self._loss or loss.kind(_SET_LOSS)
        real_errors = self._fisher == "empirical"
        lay_out = self._readout.classes_last if kind == "ce" else self._readout.rows
        weights = loss.weights() if real_errors else loss.reading().weights
        samples: float | Tensor
        scale: float | Tensor
        factors: Tensor | None = None  # on the errors that are sent
        if isinstance(weights, Tensor):
            sizes = weights.abs().expand_as(self._readout.rows(logits))
            by_row = sizes.mean(-1)
            rows = by_row.count_nonzero()
            scale = by_row.sum()
            seen.shares = by_row * (rows / nonzero(scale))
            seen.is_even = loss.is_declared
            factors = (sizes * by_row[..., None]).sqrt() * (rows / nonzero(scale))
            factors = lay_out(factors.reshape(logits.shape))
            factors = factors.ne(0).to(factors.dtype) if loss.is_declared else factors
            samples = factors.ne(0).any(-1).sum(dtype=factors.dtype)
        else:
            samples = lay_out(logits).shape[:-1].numel()
            scale = abs(float(loss.scale(needed=False)))
        seen.is_read = True
        seen.mask = loss.given.mask
        self._in_backward = seen
        self.has_pass = True
        seen.per_example = nonzero(samples) / nonzero(scale)
        if not loss.is_declared:
            seen.mass = scale / nonzero(samples)
            overflows = ~loss.like.isfinite().all() & logits.isfinite().all()
            self.may_overflow = overflows | (scale >= 2) | self.may_overflow
        with without_autocast(logits):
            self._add_inputs(seen, samples)
            if not real_errors:
                with self._passes.own_backward(loss):
                    with torch.enable_grad():
                        laid_out = lay_out(logits)
                    self._sample(seen, kind, laid_out, factors)

    def _add_inputs(self, seen: _Pass, samples: float | Tensor) -> None:
        used = {block: None for use in seen.uses for block in self._blocks[use.layer]}
        for moment in (*(b.backward for b in used), *(b.moment for b in self._structure.diagonal)):
            moment.count = moment.count + samples * seen.mass
        for use in seen.uses:
            real = None if seen.mask is None else self._at_positions(use, seen.mask)
            shares = None if seen.is_even else self._shares_at(use, seen, by_position=False)
            real, shares = (None if it is None else _by_row(use, it) for it in (real, shares))
            for block in self._blocks[use.layer]:
                block.add_inputs(use.layer, use.inputs, real, shares, seen.mass)
        seen.uses.clear()

    def _at_positions(self, use: _Use, values: Tensor) -> Tensor | None:
        return self._passes.at_positions(use.layer, use.shape, values, use.call)

    def _shares_at(self, use: _Use, seen: _Pass, by_position: bool) -> Tensor | None:
        """The rows' shares, to broadcast to the layer's output.

        A position without a target is still the context of others, so its input counts.
        """
        shares = seen.shares
        if shares is None:
            return None
        found = self._at_positions(use, shares) if by_position and shares.ndim == 2 else None
        if found is not None:
            return found
        shares = shares.reshape(len(shares), -1)
        by_sample = shares.sum(1) / shares.count_nonzero(1).clamp(min=1)
        return self._passes.at_samples(use.layer, use.shape, by_sample)

    def _sample(self, seen: _Pass, kind: str, logits: Tensor, factors: Tensor | None) -> None:
        """Sends errors whose second moment is the curvature of the loss."""
        if factors is not None and (logits.is_cpu or seen.mask is not None):
            # Rows that do not count must not change what is drawn for the others.
            counted = factors.ne(0).any(-1)
            with torch.enable_grad():
                logits = logits[counted]
                factors = factors[counted]
        values = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
        self.draws = self.draws + 1
        self._sampling = True
        generator = stream(self._seed, "fisher", self.draws, rank(), device=logits.device)
        errors = (
            (with_random_signs(error, generator) for error in exact_errors(kind, values))
            if self._fisher == "exact"
            else [sampled_error(kind, values, generator)]
        )
        try:
            for error in errors:
                self._send(seen, logits, error if factors is None else error * factors)
        finally:
            self._sampling = False

    def _send(self, seen: _Pass, output: Tensor, error: Tensor) -> None:
        diagonal = [block for block in self._structure.diagonal if block.parameter.requires_grad]
        wanted = [*(block.parameter for block in diagonal), self._watcher.anchor]
        sent = (error / seen.per_example).to(output.dtype)
        found = torch.autograd.grad(output, wanted, sent, retain_graph=True, allow_unused=True)
        for block, gradient in zip(diagonal, found[:-1], strict=True):
            if gradient is not None:
                # The errors are uncorrelated, so on average the sum's square is the sum of squares.
                block.add(gradient, seen.per_example**2 * seen.mass)


def _by_row(use: _Use, values: Tensor) -> Tensor:
    """From values that broadcast to the layer's output, one for each of its rows."""
    return values.expand(use.shape).select(use.layer.channel_axis, 0).flatten()


def sampled_error(loss: str, output: Tensor, generator: torch.Generator) -> Tensor:
    """The error for a target drawn from the model's own prediction. Classes are the last axis."""
    outputs = output.shape[-1]
    draw = output.new_empty(output.shape)
    if loss == "mse":
        return draw.normal_(generator=generator) * math.sqrt(2 / outputs)
    if loss == "bce":
        chance = output.sigmoid()
        return (chance - (draw.uniform_(generator=generator) < chance).int()) / math.sqrt(outputs)
    chance = output.softmax(-1)
    # By the cumulative sum, as `multinomial` would wait for the host to check its input.
    passed = chance.cumsum(-1) < draw[..., :1].uniform_(generator=generator)
    drawn = passed.sum(-1, keepdim=True).clamp(max=outputs - 1)
    return chance - torch.zeros_like(chance).scatter_(-1, drawn, 1.0)


def exact_errors(loss: str, output: Tensor) -> Iterator[Tensor]:
    """The C columns of a square root of the Hessian."""
    outputs = output.shape[-1]
    for unit in torch.eye(outputs, dtype=output.dtype, device=output.device):
        if loss == "mse":
            yield unit.expand_as(output) * math.sqrt(2 / outputs)
        elif loss == "bce":
            yield unit * (output.sigmoid() * (-output).sigmoid() / outputs).sqrt()
        else:
            chance = output.softmax(-1)
            yield (chance - unit) * (chance * unit).sum(-1, keepdim=True).sqrt()


def with_random_signs(error: Tensor, generator: torch.Generator) -> Tensor:
    """Keeps each sample's square, and makes the products between samples average to zero."""
    flipped = error.new_empty(*error.shape[:-1], 1).uniform_(generator=generator) < 0.5
    return torch.where(flipped, -error, error)
