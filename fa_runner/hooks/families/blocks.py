"""`network.blocks`: the pieces of `graph/blocks.py`, made safe for a rule to call in any order."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fa_runner import streams
from fa_runner.errors import SetupError
from fa_runner.graph.blocks import Cutter, Piece, Uncuttable, smallest_modules
from fa_runner.graph.dataflow import Port
from fa_runner.graph.dry_run import as_in_training
from fa_runner.hooks.context import Context
from fa_runner.hooks.families.activities import Entry
from fa_runner.hooks.guards import refusing
from fa_runner.hooks.padding import real_units
from fa_runner.hooks.state import Maker, Phase
from fa_runner.layers import calls
from fa_runner.planning.taps import Tap
from fa_runner.rules.base import Batch
from fa_runner.torch_compat import buffers, in_transform, next_serial_number

PULL_BACK = "For true backprop through one block, call block.pull_back(inputs, vector)."


class Block:
    def __init__(
        self, piece: Piece, context: Context, ends: Sequence[Tap | None], mask: Any, entries: Any
    ) -> None:
        """`ends` are the taps at its two ends. `entries` tells `backward` where signals enter."""
        self._piece = piece
        self._context = context
        self._mask = mask
        self._entries = entries
        self._before, self._tap = ends
        shape = next(iter(piece.inputs)).shape
        axis = self._before.batch_axis if self._before else 0
        self.name = piece.name
        self.input_shape = (*shape[:axis], *shape[axis + 1 :])
        self.parameters = piece.parameters

    def __call__(self, inputs: Any) -> Tensor:
        context = self._context
        first = next_serial_number()
        if in_transform() and not context.plan.assignment.inner.uses_transposed_weights:
            raise SetupError("torch.func would give backprop through a block. Use torch.autograd.")
        if isinstance(inputs, Tensor) and inputs.requires_grad and torch.is_grad_enabled():
            inputs = self._cut_off(inputs)
        output = self._run(inputs, Phase.BLOCK)
        real = real_units(self._tap, output.shape, self._mask) if self._tap else None
        if output.requires_grad:
            context.makers.add(first, Maker.BLOCK)
            earlier = self._entries.get(self.name, Entry(output.detach()))
            is_first = earlier and not earlier.tensor.requires_grad
            self._entries[self.name] = Entry(output, real) if is_first else None
        self._entries.setdefault(self.name, Entry(output, real))
        return output

    def masked(self, tensor: Tensor) -> Tensor:
        real = real_units(self._tap, tensor.shape, self._mask) if self._tap else None
        return tensor if real is None else tensor * real

    def weighted(self, tensor: Tensor, batch: Batch) -> Tensor:
        return self.masked(tensor) * self._along_samples(batch.sample_weights, tensor)

    def per_sample(self, tensor: Tensor, batch: Batch) -> Tensor:
        if not isinstance(weights := batch.sample_weights, Tensor):
            return self.masked(tensor) * (1 / weights if weights else 0)
        factors = torch.where(weights == 0, 0, weights.reciprocal())
        return self.masked(tensor) * self._along_samples(factors, tensor)

    @torch.enable_grad()
    def pull_back(self, inputs: Tensor, vector: Tensor) -> Tensor:
        output = self._run(inputs := inputs.detach().requires_grad_(), Phase.OBSERVING)
        return torch.autograd.grad(output, inputs, vector.reshape(output.shape))[0]

    def _along_samples(self, values: float | Tensor, like: Tensor) -> float | Tensor:
        if not isinstance(values, Tensor):
            return values
        axis = self._tap.batch_axis if self._tap else 0
        return values.view(-1, *[1] * (like.ndim - 1)).movedim(0, axis)

    def _run(self, inputs: Any, phase: Phase) -> Tensor:
        piece = self._piece
        torch.clear_autocast_cache()
        with ExitStack() as restored:
            restored.enter_context(self._context.state.having(phase=phase))
            if piece.buffer_tables:
                restored.enter_context(calls.copied_buffers(piece.buffer_tables.values()))
            if piece.draws:
                restored.enter_context(piece.drawing_as_recorded())
            return piece(inputs)

    def _cut_off(self, inputs: Tensor) -> Tensor:
        """Stops a gradient at another block's output, which it would reach past the rule's tap."""
        makers = self._context.makers
        pending = [inputs.grad_fn]
        met = set()
        if inputs.grad_fn and makers.of(inputs.grad_fn) in (Maker.BLOCK, Maker.MODEL):
            return inputs.detach()
        while pending:
            if (node := pending.pop()) and node not in met and node.next_functions:
                if makers.of(node):
                    message = (
                        f"No gradient may pass from block '{self.name}' into another. "
                        f"Detach what its input is made from. {PULL_BACK}"
                    )
                    return refusing(inputs, message)
                met.add(node)
                pending += [source for source, _ in node.next_functions]
        self._context.seen.through_blocks.add(self._before.name if self._before else "")
        return inputs


class BlockCutter:
    """Cuts the model anew for each batch, so that no Python of the user's is frozen.

    Where the loop vouches for that Python, the pieces are kept for all batches of one shape.
    """

    def __init__(self, context: Context, taps: list[Tap]) -> None:
        self._context = context
        self._taps = taps
        self._checked = set[object]()
        self._kept: dict[object, list[Piece]] = {}
        self._rest: Piece | None = None  # from the logits to the model's output
        self._statistics: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._streams: Any = None  # their positions before that pass, and their states after it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}, "_rest": None, "_statistics": [], "_streams": None}

    @property
    def has_cut(self) -> bool:
        return self._rest is not None

    def cut(self, x: Any, mask: Tensor | None, entries: Any, is_example: bool) -> list[Block]:
        context = self._context
        device = context.reference.device
        kind = None
        if context.promises.has_fixed_code and isinstance(x, Tensor):
            kind = x.shape, x.dtype, context.model.training, calls.autocast_now(device)
        if pieces := self._kept.get(kind):
            self._streams = streams.global_positions(device), streams.global_states(device)
            self._statistics = []
            return self._blocks_of(pieces, mask, entries)
        try:
            as_trained = as_in_training(context.model, set()) if is_example else ExitStack()
            with as_trained, torch.inference_mode(False), context.state.having(is_cutting=True):
                pieces = self._record(x)
                blocks = self._blocks_of(pieces, mask, entries)
                self._check(x, blocks, pieces)
        except Uncuttable as cause:
            model = type(context.model).__name__
            raise SetupError(
                f"{context.plan.assignment.default.name} needs blocks, and {model} cannot be cut "
                f"into them, because {cause}."
            ) from None
        if kind and all(piece.serves_any_batch for piece in pieces):
            for piece in pieces:
                piece.drop_inputs()
            self._kept[kind] = pieces
        return blocks

    def _record(self, x: Any) -> list[Piece]:
        """One piece for each block, and then the rest."""
        context = self._context
        model = context.model
        plan = context.plan
        assert plan.readout is not None
        ports = [tap.port for tap in self._taps] + [Port(plan.readout.module, False, (), False)]
        with context.state.having(phase=Phase.OBSERVING), calls.untouched(model):
            cutter = Cutter(model, plan.flow, smallest_modules(model, plan.layers, ports))
            before = streams.global_positions(context.reference.device)
            pieces = cutter.cut(x, ports)
            self._streams = before, streams.global_states(context.reference.device)
            self._statistics = [(own, dict(own)) for own in map(buffers, model.modules())]
        pieces[-2].name = "output"
        return pieces

    def _blocks_of(self, pieces: list[Piece], mask: Tensor | None, entries: Any) -> list[Block]:
        *pieces, self._rest = pieces
        taps = {tap.name: tap for tap in self._taps}
        ends = [None, *(taps[piece.name] for piece in pieces[:-1]), None]
        return [
            Block(piece, self._context, ends[index : index + 2], mask, entries)
            for index, piece in enumerate(pieces)
        ]

    def output_for(self, logits: Tensor) -> Any:
        if self._rest is None:
            raise SetupError("Only the logits from network.blocks can stand in a trace's place.")
        return self._rest(logits)

    @torch.no_grad()
    def keep_statistics(self) -> None:
        """Running statistics move once in a step, as in the pass that the blocks were cut from."""
        for own, moved in self._statistics:
            for name, value in moved.items():
                fits = value is not None and own[name].shape == value.shape
                own[name] = own[name].copy_(value) if fits else value

    def advance_streams(self) -> bool:
        """So do the global random streams. False if something else has drawn from them since."""
        (before, after) = self._streams
        device = self._context.reference.device
        if is_unmoved := streams.global_positions(device) == before:
            streams.set_global_states(after, device)
        return is_unmoved

    @torch.no_grad()
    def _check(self, x: Any, blocks: list[Block], pieces: list[Piece]) -> None:
        """Once for each kind of batch: the chained blocks have to give what the model gave."""
        kind = self._context.model.training, *(tensor.shape for tensor in calls.tensors_in(x))
        if kind in self._checked:
            return
        for block, following in zip(blocks, pieces[1:], strict=True):
            x = block(x)
            (wanted,) = following.inputs.values()
            slack = max(1e-3, 4 * torch.finfo(x.dtype).eps) * wanted.norm()
            if not (following.changes_input or x.is_meta) and (x - wanted).norm() > slack:
                raise Uncuttable(f"block '{block.name}' gives other values when it runs again")
        self._checked.add(kind)
