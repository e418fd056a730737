"""The hooks of AugLocal, whose heads are the rest of the model, thinned.

A head has to run as soon as its tap is reached, before the blocks that it copies. So each call of
the model first gets a `Replay` of its blocks, from a recording that is made once for each shape.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fa_runner.errors import SetupError, listing
from fa_runner.graph.blocks import Cutter, Piece, Uncuttable, smallest_modules
from fa_runner.graph.dataflow import Port
from fa_runner.graph.dry_run import as_in_training
from fa_runner.graph.replay import Recording, Recordings
from fa_runner.hooks.context import Context
from fa_runner.hooks.families.copied_blocks import CopiedBlocks, SharedReadout
from fa_runner.hooks.families.heads import HeadFamily, HeadLoss, Lesson, Rows
from fa_runner.hooks.loss.loop_loss import LoopLoss
from fa_runner.hooks.state import Phase
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.planning.taps import Tap
from fa_runner.ranks import replica
from fa_runner.rules import AugLocal
from fa_runner.rules.base import Batch
from fa_runner.rules.tap_rule import Site, Visit
from fa_runner.streams import as_global
from fa_runner.torch_compat import unrecorded, unseen_by_modes


class ThinnedFamily(HeadFamily):
    rule: AugLocal

    def __init__(self, rule: AugLocal, context: Context) -> None:
        self.rule = rule
        self.context = context
        if context.plan.flow.may_skip:
            raise SetupError(
                f"{rule.name} cannot copy the blocks of a model that skips some at random. "
                "Turn LayerDrop off."
            )
        with as_in_training(context.model, set()):
            self._example = self._record(calls.as_arguments(context.example)).blocks
        super().__init__(rule, context)
        del self._example
        self._recordings = Recordings(context.model, self._record)

    def install(self) -> list[Any]:
        model = self.context.model
        hook = model.register_forward_pre_hook(self._at_call, prepend=True, with_kwargs=True)
        return [hook, *super().install()]

    def originals(self) -> dict[Tensor, Tensor]:
        return {own: it for head in self._heads() for own, it in head.originals.items()}

    def parameters(self) -> dict[str, nn.Parameter]:
        named = super().parameters()
        originals = self.originals()
        return {name: p for name, p in named.items() if originals.get(p) is not p}

    def tensors(self) -> list[Tensor]:
        originals = self.originals()
        return [tensor for tensor in super().tensors() if originals.get(tensor) is not tensor]

    def learned_at(self, tap: Tap) -> list[Any]:
        head: Any = self.modules[tap.name]
        return [p for p in super().learned_at(tap) if not head.is_shared(p)]

    def _heads(self) -> list[CopiedBlocks]:
        return [head for head in self.modules.values() if isinstance(head, CopiedBlocks)]

    def _head_at(self, tap: Tap, site: Site) -> nn.Module:
        blocks = self._example
        first = 1 + [block.name for block in blocks].index(tap.name)
        later = range(first, len(blocks) - 1)
        # A block without a layer, such as a final norm, is always kept and does not count.
        weights = {p for layer in self.context.plan.layers for p in layer.weight_parameters()}
        counted = [index for index in later if not weights.isdisjoint(blocks[index].parameters())]
        picked = self.rule.copied([_changes_shape(blocks[index]) for index in counted])
        left_out = set(counted) - {counted[place] for place in picked}
        chosen = [index for index in range(first, len(blocks)) if index not in left_out]
        layer = self._shared_output_layer()
        readout = None
        if layer:
            width = next(node.width for node in self.context.plan.flow.nodes if node.layer is layer)
            readout = SharedReadout(layer, width)
        head = CopiedBlocks(self.context.model, blocks, chosen, readout, layer)
        init = self.rule.head_init
        if init == "fresh" or (init == "auto" and not _looks_trained(self.context.model)):
            head.draw_afresh()
        return head

    def _shared_output_layer(self) -> Layer | None:
        plan = self.context.plan
        layers = [layer for layer in plan.layers if layer.name in plan.output_layers]
        called = {step.callee for step in self._example[-1].steps}
        is_possible = len(layers) == 1 and layers[0].module in called
        if self.rule.shared_readout == "auto":
            reads_tokens = any(node.is_embedding for node in plan.flow.nodes)
            return layers[0] if is_possible and reads_tokens and self.readout.per_position else None
        if self.rule.shared_readout and not is_possible:
            raise SetupError(
                "shared_readout needs one output layer that is called on its own, and this model "
                f"ends in {listing(plan.output_layers) or 'none'}."
            )
        return layers[0] if self.rule.shared_readout else None

    @torch.compiler.disable
    def _at_call(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        state = self.state
        if not (state.in_forward and state.active) or state.latest.given.replay:
            return
        if all(self.context.is_elsewhere(tap.name) for tap in self.taps):
            return
        with self._observing():
            replay = self._recordings.replay((args, kwargs))
        state.latest.given = state.latest.given._replace(replay=replay)

    def _observing(self) -> AbstractContextManager[None]:
        state = self.context.state
        latest = replace(state.latest, called=Counter())
        return state.having(phase=Phase.OBSERVING, latest=latest)

    def _record(self, arguments: calls.Arguments) -> Recording:
        """By a pass that keeps nothing for autograd, and is no part of a recorded step."""
        model = self.context.model
        plan = self.context.plan
        assert plan.readout is not None
        ports = [*plan.block_ends, Port(plan.readout.module, False, (), False)]
        cutter = Cutter(model, plan.flow, smallest_modules(model, plan.layers, ports), lasting=True)
        try:
            with (
                unrecorded(),
                _intercepted(plan.layers),
                torch.inference_mode(False),
                self._observing(),
                self.context.state.having(is_cutting=True),
                calls.untouched(model),
                saved_tensors_hooks(_forget, _refuse_kept),
            ):
                *blocks, _ = cutter.cut(arguments, ports, lambda it: model(*it[0], **it[1]))
            if [block.name for block in blocks] != [port.name for port in ports]:
                raise Uncuttable("this batch takes another way through it than the example did")
        except Uncuttable as cause:
            raise SetupError(
                f"{self.rule.name} copies blocks, and {type(model).__name__} cannot be cut into "
                f"them, because {cause}. Use local."
            ) from None
        blocks[-1].name = "output"
        return Recording(model, blocks)

    def _lesson_at(
        self, tap: Tap, activity: Tensor, error: Tensor, loss: LoopLoss, batch: Batch
    ) -> Lesson:
        """The head reads the tapped tensor as it is, and gives logits as the model does."""
        head: Any = self.modules[tap.name]
        head.replay = loss.given.replay
        per_position = self.readout.per_position
        at_output = Tap(
            tap.port, (self.readout.outputs,), sequence=per_position, aligned=per_position
        )
        rows = Rows(at_output, self.readout.rows(error), None)
        task_loss = HeadLoss(loss, self.rule.head_loss, rows)
        dtype = self.context.reference.dtype

        def predict(inputs: Tensor) -> Tensor:
            # The modes are there for the model's own functions.
            with unseen_by_modes(), self._own_stream(tap, head, inputs):
                logits = head(inputs)
            return rows.spread(self.readout.rows(logits)).to(dtype)

        tapped = activity.detach().requires_grad_()
        channel = self.channels[tap.name]
        visit = Visit(tap.name, tapped, predict, rows.activity, batch, task_loss, channel)
        return self._teach(tap, visit, task_loss, lambda signal: signal)

    def _own_stream(
        self, tap: Tap, head: CopiedBlocks, like: Tensor
    ) -> AbstractContextManager[None]:
        """A head's dropout leaves the model's masks as they are under any other rule."""
        if not head.draws:
            return nullcontext()
        return as_global(self.channels[tap.name].generator(replica(), like=like), like.device)


@contextmanager
def _intercepted(layers: list[Layer]) -> Iterator[None]:
    """A weight that a function applies is a step of its own only while something watches it."""
    wraps = calls.show_hooks_to_compiler(layer.module for layer in layers)
    try:
        yield
    finally:
        for wrap in wraps:
            wrap.remove()


def _changes_shape(block: Piece) -> bool:
    (entry,) = block.inputs
    return bool(entry.shape != block.output.shape)


def _looks_trained(model: nn.Module) -> bool:
    """A norm's gains all start at one value."""
    norms = (module for module in model.modules() if "Norm" in type(module).__name__)
    gains = (getattr(norm, "weight", None) for norm in norms)
    return any(isinstance(it, Tensor) and not it.is_meta and it.min() != it.max() for it in gains)


def _forget(_: Tensor) -> None:
    return None


def _refuse_kept(_: None) -> NoReturn:
    raise SetupError(
        "For a new shape of input, AugLocal first records a pass of the model. The loss has used a "
        "tensor that the model or a hook has kept from that pass. Keep only the latest of each."
    )
