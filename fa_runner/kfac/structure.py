"""Finding the Kronecker factors of every parameter in the dry run's graph."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from fa_runner.errors import SetupError, listing, pasteable, suggestion
from fa_runner.graph.dataflow import Dataflow, Node
from fa_runner.kfac.blocks import DiagonalBlock, Factor, KroneckerBlock, Moment
from fa_runner.layers.adapted import Adapted
from fa_runner.layers.base import Layer, MatrixLayer

_COPIES = 3  # the running mean, its inverse, and the sum on its way into the mean


@dataclass
class Structure:
    kronecker: list[KroneckerBlock]
    diagonal: list[DiagonalBlock]

    def moments(self) -> list[Moment]:
        factors = [f for block in self.kronecker for f in (block.forward, block.backward) if f]
        return [*dict.fromkeys(factors), *(block.moment for block in self.diagonal)]

    def fits(self, saved: Sequence[Mapping[str, Any]]) -> bool:
        moments = self.moments()
        return len(moments) == len(saved) and all(
            part["mean"] is None or part["mean"].shape == moment.shape
            for moment, part in zip(moments, saved, strict=True)
        )

    def megabytes(self) -> float:
        sizes = (math.prod(moment.shape) * moment.dtype.itemsize for moment in self.moments())
        return _COPIES * sum(sizes) / 2**20

    def describe(self) -> dict[str, str]:
        described = {block.moment.name: "diagonal" for block in self.diagonal}
        for block in self.kronecker:
            for layer in block.layers:
                earlier = [described[layer.name]] if layer.name in described else []
                described[layer.name] = "; ".join([*earlier, block.describe()])
        return described


def find_structure(
    model: nn.Module,
    flow: Dataflow,
    *,
    blocks: tuple[int, int],
    memory_limit_mb: float,
    diagonal: Sequence[str],
    native_only: bool = False,
) -> Structure:
    """`blocks` are the largest block sizes of A and of G; 0 leaves a factor out.

    With `native_only`, the weights of GRUs, RNNs and functions are diagonal.
    """
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    trainable = {p: name for p, name in names.items() if p.requires_grad}
    for pattern in diagonal:
        if not any(fnmatchcase(name, pattern) for name in names.values()):
            raise SetupError(
                f"'{pattern}' names no parameter. {suggestion(pattern, names.values())}"
            )
    free = {p for p, n in trainable.items() if not any(fnmatchcase(n, d) for d in diagonal)}
    adapted = (layer for layer in flow.called if isinstance(layer, Adapted))
    if layer := next((it for it in adapted if not free.isdisjoint(it.weight_parameters())), None):
        advice = pasteable("diagonal", ["*lora_*"], "preconditioner")
        raise SetupError(
            f"K-FAC has no Kronecker factors for the LoRA adapter of '{layer.name}'.\n"
            f"Use no LoRA, or give the adapters a diagonal curvature with {advice}."
        )
    # The factors of a computed weight are not those of the parameters that take the step.
    layers = [ly for ly in flow.called if ly.native or not (native_only or ly.computed)]
    others = {p for ly in flow.called if ly not in layers for p in ly.parameters()}
    read = {name for node in flow.nodes for name in node.reads}
    members = _kronecker_members(
        layers, others | {p for p in names if names[p] in read}, names, free
    )
    covered = {p for _, weight, bias in members for p in (weight, bias)}
    rest = {p: name for p, name in trainable.items() if p not in covered}
    diagonals = [DiagonalBlock(p, Moment(name, tuple(p.shape), p)) for p, name in rest.items()]
    while True:
        structure = Structure(_kronecker_blocks(flow, members, *blocks), diagonals)
        if structure.megabytes() <= memory_limit_mb:
            return structure
        if max(blocks) == 1:
            raise SetupError(
                f"K-FAC needs at least {structure.megabytes():.3g} MiB for this model. "
                f"Raise memory_limit_mb from {memory_limit_mb}."
            )
        largest = max(blocks) // 2
        blocks = min(blocks[0], largest), min(blocks[1], largest)


Member = tuple[list[MatrixLayer], Tensor | None, Tensor | None]


def _kronecker_members(
    called: list[Layer], used_outside: set[Tensor], names: dict[Tensor, str], free: set[Tensor]
) -> list[Member]:
    """Each block's layers, weight and bias."""
    users: dict[Tensor, list[Layer]] = {}
    for layer in called:
        for parameter in layer.parameters():
            users.setdefault(parameter, []).append(layer)
    factored: dict[Tensor, list[MatrixLayer]] = {}
    for parameter, layers in users.items():
        if parameter not in free:
            continue
        kinds = {(layer.kind, getattr(layer, "groups", 1)) for layer in layers}
        if len(kinds) > 1 or parameter in used_outside:
            if not any(layer.native for layer in layers):
                continue
            advice = pasteable("diagonal", [names[parameter]], "preconditioner")
            raise SetupError(
                f"K-FAC cannot factor '{names[parameter]}': {listing(ly.name for ly in layers)} "
                "shares it with a different kind of operation.\n"
                f"Untie it, or approximate it with {advice}."
            )
        if matrix_layers := [layer for layer in layers if isinstance(layer, MatrixLayer)]:
            factored[parameter] = matrix_layers

    members: list[Member] = []
    for weight, tied in list(factored.items()):
        if weight is tied[0].weight:
            bias = tied[0].bias
            joined = bias is not None and factored.get(bias) == tied
            members.append((tied, weight, bias if joined else None))
    taken = {p for _, weight, bias in members for p in (weight, bias)}
    return members + [(tied, None, bias) for bias, tied in factored.items() if bias not in taken]


def _kronecker_blocks(
    flow: Dataflow, members: list[Member], forward_block: int, backward_block: int
) -> list[KroneckerBlock]:
    uses: dict[Layer, list[Node]] = {}
    for node in flow.nodes:
        if node.layer:
            uses.setdefault(node.layer, []).append(node)
    blocks = []
    shared: dict[Hashable, Factor] = {}
    for layers, weight, bias in members:
        first = layers[0]
        groups, outputs, inputs = first.as_matrix(first.weight).shape
        backward = Factor(first.name, groups, outputs, backward_block, first.weight)
        if weight is None:
            blocks.append(KroneckerBlock(layers, None, bias, None, backward))
            continue
        reads = tuple((_source(n), ly.geometry) for ly in layers for n in uses.get(ly, []))
        own = Factor(first.name, groups, inputs + (bias is not None), forward_block, first.weight)
        forward = shared.setdefault((frozenset(reads), bias is None) if reads else first, own)
        blocks.append(KroneckerBlock(layers, weight, bias, forward, backward, forward is own))
    return blocks


def _source(node: Node) -> Hashable:
    """Identifies the tensor that a layer reads."""
    while node.inputs and node.inputs[0].port:
        node = node.inputs[0]
    return (node.inputs[0], node.slots[0]) if node.inputs else node
