"""The hooks that feed K-FAC's factors from a training pass."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.hooks.attached import AttachedRule
from fa_runner.hooks.padding import real_rows
from fa_runner.kfac.blocks import KroneckerBlock
from fa_runner.kfac.fisher import exact_errors, sampled_error, with_random_signs
from fa_runner.kfac.structure import Structure
from fa_runner.layers.base import Layer, MatrixLayer
from fa_runner.layers.calls import map_first_output, without_autocast
from fa_runner.layers.watch import Listener, Watcher
from fa_runner.planning.readout import Readout
from fa_runner.ranks import rank, world_size
from fa_runner.streams import stream
from fa_runner.torch_compat import in_backward


class Collector:
    """Errors go back through the rule's own graph, so K-FAC adds no weight transport."""

    def __init__(
        self,
        rule: AttachedRule,
        readout: Readout,
        structure: Structure,
        *,
        loss: str,
        fisher: str,
        seed: int,
        keep_parts: bool,
    ) -> None:
        self.collecting = True
        self.draws = 0
        self.parts: dict[KroneckerBlock, list[tuple[Tensor, Tensor]]] = {}
        self._passes, self._readout, self._structure = rule.board.state, readout, structure
        self._loss, self._fisher, self._seed, self._keep_parts = loss, fisher, seed, keep_parts
        self._board, self._sampling = rule.board, False
        self._calls: Counter[Layer] = Counter()  # in this pass
        self._uses: Counter[KroneckerBlock] = Counter()  # in this step
        self._samples = 0  # N of the last pass
        self._blocks: dict[Layer, list[KroneckerBlock]] = {}
        for block in structure.kronecker:
            for layer in block.layers:
                self._blocks.setdefault(layer, []).append(block)
        self._watcher = Watcher(list(self._blocks), self._at_layer)
        last = rule.model.get_submodule(readout.module)
        self._handle = last.register_forward_hook(self._at_readout)

    def remove(self) -> None:
        self._watcher.remove()
        self._handle.remove()

    def take_parts(self) -> dict[KroneckerBlock, list[tuple[Tensor, Tensor]]]:
        """The input and δ of each block whose gradient is the product of just those two."""
        whole = {block: parts for block, parts in self.parts.items() if self._uses[block] == 1}
        self.parts, self._uses = {}, Counter()
        return whole

    def add_real_gradients(self) -> None:
        """The diagonal's empirical estimate, from the gradient of the whole batch."""
        if self._fisher == "empirical":
            for block in self._structure.diagonal:
                if block.parameter.grad is not None:
                    block.add(block.parameter.grad, block.moment.count**2 * world_size())

    @property
    def _training(self) -> bool:
        return self._passes.active and self._passes.training and not self._passes.probing

    def _at_layer(self, layer: Layer, inputs: Tensor, output: Tensor) -> Listener | None:
        assert isinstance(layer, MatrixLayer)
        if not self._training:
            return None
        rows = output.numel() // output.shape[layer.channel_axis]
        blocks = self._blocks[layer]
        kept = [b for b in blocks if self._keep_parts and b.parts_are_cheaper(rows)]
        self._uses.update(blocks if not in_backward() else ())
        if self.collecting and not in_backward():
            real = real_rows(layer, output, self._board, self._calls[layer])
            self._calls[layer] += 1
            with without_autocast(inputs):
                for block in blocks:
                    block.add_inputs(layer, inputs, None if real is None else real.flatten())
        return partial(self._at_delta, layer, inputs, kept) if kept or self.collecting else None

    def _at_delta(
        self, layer: MatrixLayer, inputs: Tensor, kept: list[KroneckerBlock], delta: Tensor
    ) -> None:
        if self.collecting and (self._sampling or self._fisher == "empirical"):
            for block in self._blocks[layer]:
                block.backward.add(layer.output_rows(delta), self._per_example**2)
        if not self._sampling:
            for block in kept:
                self.parts.setdefault(block, []).append((inputs, delta))

    @property
    def _per_example(self) -> float | Tensor:
        """What turns a gradient of the scaled mean loss into one of a single sample's loss."""
        return self._samples / self._passes.loss_scale

    @torch.compiler.disable
    def _at_readout(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._training and self.collecting and not in_backward():
            self._calls.clear()
            map_first_output(output, self._collect)

    def _collect(self, output: Tensor) -> Tensor:
        dtype = torch.promote_types(output.dtype, torch.float32)
        # Cross-entropy takes its classes from axis 1 of a map, such as a segmentation's.
        mapped = self._loss == "ce" and output.ndim > 2 and not self._readout.per_position
        laid_out = output.movedim(1, -1) if mapped else self._readout.rows(output)
        real = self._readout.real_rows(laid_out.shape[:-1], self._passes.taken.mask)
        laid_out = laid_out if real is None else laid_out[real]
        logits = laid_out.detach().to(dtype)
        self._samples = logits.numel() // logits.shape[-1]
        for block in self._structure.kronecker:
            block.backward.count += self._samples
        for diagonal in self._structure.diagonal:
            diagonal.moment.count += self._samples
        if self._fisher == "empirical":
            return output
        self._sampling = True
        try:
            with self._passes.having(probing=True), without_autocast(output):
                self.draws += 1
                generator = stream(self._seed, "fisher", self.draws, rank(), device=output.device)
                if self._fisher == "exact":
                    for error in exact_errors(self._loss, logits):
                        self._send(laid_out, with_random_signs(error, generator))
                else:
                    self._send(laid_out, sampled_error(self._loss, logits, generator))
        finally:
            self._sampling = False
        return output

    def _send(self, output: Tensor, error: Tensor) -> None:
        diagonal = [block for block in self._structure.diagonal if block.parameter.requires_grad]
        *gradients, _ = torch.autograd.grad(
            output,
            [*(block.parameter for block in diagonal), self._watcher.anchor],
            (error / self._per_example).to(output.dtype),
            retain_graph=True,
            allow_unused=True,
        )
        for block, gradient in zip(diagonal, gradients, strict=True):
            if gradient is not None:
                # The errors are uncorrelated, so on average the sum's square is the sum of squares.
                block.add(gradient, self._per_example**2)
