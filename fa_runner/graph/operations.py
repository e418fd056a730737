"""What autograd's operations do. One that is not listed here is trusted with nothing."""

from typing import Any

from torch.autograd.function import BackwardCFunction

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
