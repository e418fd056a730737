"""The graph of one forward pass, as a dry run saw it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from fa_runner.layers.base import Layer
from fa_runner.layers.functional.interception import Interception


@dataclass(frozen=True)
class Call:
    """One call of a function, known by the module that returned last before it."""

    after: str
    preceding: tuple[nn.Module, ...] = field(repr=False)  # what `after` names
    visit: int  # which return of it, from 1
    visits: int
    function: str | None  # None is that return itself, of a weight that has no module of its own
    ordinal: int  # which call of this function since then, from 1
    entered: tuple[str, ...]  # the modules that have been entered since then, and not left
    stepwise: bool  # `visits` may change with the length of a sequence

    @property
    def name(self) -> str:
        visit = f"@{self.visit}" if self.visits > 1 else ""
        ordinal = f".{self.ordinal}" if self.ordinal > 1 else ""
        return f"{self.after}{visit}:{self.function or 'output'}{ordinal}"


@dataclass(frozen=True)
class Port:
    """Where a hook can stand: at a module's first input or output, or after a `call` inside it."""

    module: str
    at_input: bool
    shape: tuple[int, ...]
    channels_last: bool
    call: Call | None = None

    @staticmethod
    def at(tensor: Tensor, module: str, at_input: bool = False, call: Call | None = None) -> "Port":
        channels_last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
        return Port(module, at_input, tuple(tensor.shape), channels_last, call)

    @property
    def name(self) -> str:
        if self.call:
            return self.call.name
        return f"{self.module}:input" if self.at_input else self.module


@dataclass(eq=False)
class Node:
    """One operation of the pass: a layer, a port, a parameter, an input or any other."""

    operation: str
    inputs: list["Node"] = field(default_factory=list, repr=False)
    slots: list[int] = field(default_factory=list)  # which output of each input node is read
    users: list["Node"] = field(default_factory=list, repr=False)
    shape: tuple[int, ...] = ()  # of its first output
    index: int | None = None  # the entry that it selects along an axis
    layer: Layer | None = None
    width: int = 0  # a layer's output channels
    dtype: torch.dtype | None = None  # and their type
    port: Port | None = None
    parameter: str | None = None
    is_model_input: bool = False
    reads: list[str] = field(default_factory=list)  # parameters that it applies outside any layer
    hidden_weights: list[str] = field(default_factory=list)  # those of them that mix features

    @property
    def is_embedding(self) -> bool:
        return self.operation in LOOKUPS

    @property
    def weighted(self) -> bool:
        return bool(self.layer or self.hidden_weights or self.is_embedding)

    @property
    def name(self) -> str:
        return self.layer.name if self.layer else (self.hidden_weights or self.reads)[0]


@dataclass
class Dataflow:
    nodes: list[Node]  # every node stands after its inputs
    outputs: list[Node]
    output_shape: tuple[int, ...] | None  # None unless the model returns one tensor
    returned: list[tuple[int, ...]]  # the shapes of all tensors that it returns
    called: list[Layer]  # in the order of their first calls
    vectors: set[str]  # parameters with at most one axis longer than 1
    interception: Interception  # has to be installed, for the layers that functions apply
    kept: set[Node]  # whose results the model returns, stores, or uses for more than its output
    thresholded: set[Node]  # whose results meet a threshold, as a spiking neuron's potential does
    may_skip: bool = False  # a pass may leave out layers at random, as under LayerDrop
    has_checkpoints: bool = False  # some layers run again in the backward pass

    def visits(self, port: str) -> list[Node]:
        return [node for node in self.nodes if node.port and node.port.name == port]

    def stands_alone(self, node: Node) -> bool:
        """Whether a pass reaches this port once, and no module's port has the same tensor."""
        if node.port is None or len(self.visits(node.port.name)) > 1:
            return False
        twins = node.users if node.port.call and len(node.users) == 1 else []
        return not any(map(self.stands_alone, twins))

    def final_nodes(self) -> set[Node]:
        """The nodes with no weight between them and the output, on any path."""
        return set(self.nodes) - upstream(node for node in self.nodes if node.weighted)

    def bottlenecks(self, end: Node) -> list[Node]:
        """The nodes that every path from the data to `end` passes through, in order."""
        inside = upstream([end]) | {end}
        first_layers = [n for n in inside if n.layer and not _weights_before(n)]
        # An input that only joins in later, such as an attention mask, is no part of the trunk.
        early = upstream(first_layers) if first_layers else inside
        sources = {node for node in early if node.is_model_input or node.is_embedding}
        sources = sources or set(first_layers)
        on_trunk = (sources | downstream(sources)) & inside
        trunk = [node for node in self.nodes if node in on_trunk]
        position = {node: index for index, node in enumerate(trunk)}
        furthest = max((position[node] for node in sources), default=0)
        found = []
        for index, node in enumerate(trunk):
            if furthest <= index:
                found.append(node)
            furthest = max([furthest, *(position.get(user, 0) for user in node.users)])
        return found


def upstream(starts: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> set[Node]:
    """All that `starts` depend on. A node that meets `stop` is included, and not passed."""
    return _reach(starts, lambda node: node.inputs, stop)


def downstream(starts: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> set[Node]:
    return _reach(starts, lambda node: node.users, stop)


def nearest_weights(node: Node) -> set[Node]:
    return {found for found in upstream([node], lambda n: n.weighted) if found.weighted}


def _weights_before(node: Node) -> bool:
    return any(not found.is_embedding for found in nearest_weights(node))


def _reach(
    starts: Iterable[Node],
    neighbours: Callable[[Node], list[Node]],
    stop: Callable[[Node], bool] | None,
) -> set[Node]:
    reached: set[Node] = set()
    pending = [neighbour for start in starts for neighbour in neighbours(start)]
    while pending:
        node = pending.pop()
        if node not in reached:
            reached.add(node)
            if stop is None or not stop(node):
                pending += neighbours(node)
    return reached


CUSTOM = "custom "  # before the name of an `autograd.Function`, so that it equals none below


def _nodes(operators: str) -> frozenset[str]:
    """Autograd numbers the overloads of each operator."""
    return frozenset(f"{name}Backward{n}" for name in operators.split() for n in range(6))


PRODUCTS = _nodes(
    "Mm Bmm Mv Dot Vdot Addmm Addbmm Baddbmm Addmv Matmul Linear MkldnnLinear Trilinear GroupedMm "
    "SparseAddmm SparseMmReduceImpl SparseSampledAddmm SparseSparseMatmul Cdist Pdist "
    "EuclideanDist Convolution ConvolutionOverrideable ConvTbc"
)
MIXING = PRODUCTS | _nodes(
    "CudnnRnn MiopenRnn MkldnnRnnLayer "
    "LstmMps ThnnFusedGruCell ThnnFusedLstmCell ScaledDotProductCudnnAttention "
    "ScaledDotProductEfficientAttention ScaledDotProductFlashAttention "
    "ScaledDotProductFlashAttentionForCpu ScaledDotProductFusedAttentionOverrideable"
)
RESHAPING = _nodes("View UnsafeView ReshapeAlias ReshapeCopy Squeeze Unsqueeze") | {"port"}
REARRANGING = RESHAPING | _nodes("Permute Transpose T Clone ToCopy Alias") | {"CopyBackwards"}
_POOLING = _nodes(
    "AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D MaxPool2D MaxPool2DWithIndices "
    "MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D FractionalMaxPool2D "
    "FractionalMaxPool3D Mean Amax Max NativeDropout FusedDropout"
)
_PICKING = _nodes(
    "Select Slice Index UnsafeIndex IndexSelect MaskedSelect IndexPut IndexPutImpl IndexAdd "
    "IndexCopy IndexFill Expand AsStrided PackPaddedSequence ConstantPadNd ReflectionPad1D "
    "ReflectionPad2D ReflectionPad3D ReplicationPad1D ReplicationPad2D ReplicationPad3D "
    "UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleNearestExact1D "
    "UpsampleNearestExact2D UpsampleNearestExact3D UpsampleLinear1D UpsampleBilinear2D "
    "UpsampleBilinear2DAa UpsampleBicubic2D UpsampleBicubic2DAa UpsampleTrilinear3D"
) | {"CopySlices"}
JOINING = _nodes("Cat Stack IndexPut IndexPutImpl") | {"CopySlices"}
NORMALISING = _nodes(
    "NativeLayerNorm NativeGroupNorm NativeBatchNorm NativeBatchNormLegit CudnnBatchNorm "
    "MiopenBatchNorm NativeBatchNormLegitNoTraining BatchNormNoUpdate BatchNormWithUpdate "
    "FusedRmsNorm"
)
SHIFTING = _nodes("Add Sub Rsub Where")
SCALING = _nodes("Mul Div")
SUMMING = _nodes("Sum Mean")
SQUASHING = _nodes("Softmax LogSoftmax SafeSoftmax Sigmoid LogSigmoid")
LOOKUPS = _nodes("Embedding EmbeddingBag")
UNBINDING = _nodes("Unbind Split SplitWithSizes")
_ELEMENTWISE = _nodes("Neg Addcmul Addcdiv MaskedFill ScatterAdd")
# What code writes between its modules, as opposed to an activation or a normalisation.
ARITHMETIC = MIXING | JOINING | SHIFTING | SCALING | SUMMING | _ELEMENTWISE

_POOLS = ("avg", "max", "lp", "adaptive_avg", "adaptive_max")
# The functions that `nn`'s pooling and dropout modules call.
THINNING_FUNCTIONS = frozenset(
    {f"{kind}_pool{rank}d" for kind in _POOLS for rank in (1, 2, 3)}
    | {"fractional_max_pool2d", "fractional_max_pool3d"}
    | {f"dropout{rank}" for rank in ("", "1d", "2d", "3d")}
)


def operation_of(function: Any) -> str:
    """The name of a node of autograd's graph."""
    return CUSTOM * isinstance(function, BackwardCFunction) + type(function).__name__


def is_passive(operation: str, inputs: int) -> bool:
    """It pools, drops or rearranges values, as opposed to an activation or a normalisation."""
    # On the CPU, dropout is a product with a mask that has no gradient.
    dropping = operation == "MulBackward0" and inputs == 1
    return dropping or any(operation in kind for kind in (REARRANGING, _POOLING, _PICKING))
