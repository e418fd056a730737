"""Reading a call such as `F.linear` or `einsum` as a weight, an input and a linear map."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import pasteable
from fa_runner.layers.base import Layer
from fa_runner.layers.calls import function_name
from fa_runner.layers.kinds import Conv, ConvTranspose, Linear, TransposedLinear, VectorLinear
from fa_runner.layers.weight_origin import WeightOrigin, WeightOrigins

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Dense:
    transposed: bool  # the weight is (inputs, outputs)

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.ndim == 1:
            return F.linear(inputs, weight[None], bias)
        return F.linear(inputs, weight.T if self.transposed else weight, bias)

    def layer(self, name: str, module: Any) -> Layer:
        if module.weight.ndim == 1:
            return VectorLinear(name, module)
        return (TransposedLinear if self.transposed else Linear)(name, module)


@dataclass(frozen=True)
class Convolution:
    rank: int
    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    groups: int
    output_padding: Sizes | None  # None unless it is transposed

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        function = f"conv{'' if self.output_padding is None else '_transpose'}{self.rank}d"
        return getattr(F, function)(inputs, weight, bias, **self._window())

    def layer(self, name: str, module: Any) -> Layer:
        plain = self.output_padding is None
        kind = getattr(nn, f"Conv{'' if plain else 'Transpose'}{self.rank}d")
        kernel = tuple(module.weight.shape[2:])
        like = kind(self.groups, self.groups, kernel, **self._window(), device="meta")
        return (Conv if plain else ConvTranspose)(name, module, like)

    def _window(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self).items() if k != "rank" and value is not None}


@dataclass(frozen=True)
class Contraction:
    """Any other product: `einsum`, `tensordot`, or `matmul` with a stack of matrices."""

    function: str
    axes: Any  # einsum's equation, or tensordot's dims
    weight_first: bool

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        first, second = (weight, inputs) if self.weight_first else (inputs, weight)
        if self.function == "einsum":
            return torch.einsum(self.axes, first, second)
        if self.function == "tensordot":
            return torch.tensordot(first, second, self.axes)
        return first @ second

    def layer(self, name: str, module: Any) -> Layer:
        return _Contracted(name, module, self)


@dataclass(frozen=True)
class Routed:
    """A stack of matrices, of which the data chooses one for each row: a mixture of experts.

    Each call has its own choice, so the map comes with the call.
    """

    def layer(self, name: str, module: Any) -> Layer:
        return _RoutedLayer(name, module)


class _RoutedLayer(Layer):
    kind = "linear, routed"
    routed = True
    _route: Callable[..., Tensor]

    def as_last_called(self) -> Layer:
        called = copy.copy(self)
        called._route = self.module.route  # type: ignore[assignment]
        return called

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return self._route(inputs, matrix, None)

    @torch.enable_grad()
    def input_gradient(self, delta: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
        # Not by `torch.func`, which a library's own operator may not support.
        inputs = delta.new_zeros(shape, requires_grad=True)
        return torch.autograd.grad(self.apply(inputs, matrix), inputs, delta.contiguous())[0]

    def noise_shape(self, rows: int) -> tuple[int, ...]:
        raise _no_mirror(self, "which matrix a row of noise would meet")


class _Contracted(Layer):
    def __init__(self, name: str, module: nn.Module, form: Contraction) -> None:
        super().__init__(name, module)
        self.kind = form.function
        self._form = form
        if form.function == "einsum" and "->" in form.axes:
            operands, output = form.axes.replace(" ", "").split("->")
            inputs = operands.split(",")[form.weight_first]
            made = [i for i, axis in enumerate(output) if axis not in inputs]
            if made and "." not in output[made[-1] :]:
                self.channel_axis = made[-1] - len(output)

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return self._form(inputs, matrix, None)

    def noise_shape(self, rows: int) -> tuple[int, ...]:
        raise _no_mirror(self, f"which axes of its {self.kind} hold the samples")


def _no_mirror(layer: Layer, unknown: str) -> RuntimeError:
    return RuntimeError(
        f"WM cannot mirror '{layer.name}': {unknown} is not known. Give it another rule, as in "
        f"{pasteable('layers', {layer.name: 'FA'})}."
    )


class Product(NamedTuple):
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    form: Dense | Convolution | Contraction | Routed
    declared: bool = False  # the function itself says which operand is the weight
    from_left: bool = False  # the weight acts on the input's columns
    route: Callable[..., Tensor] | None = None  # this call's map, if the form is `Routed`

    def laid_out(self, run: Callable[[Tensor], Tensor]) -> Tensor:
        """The original function's result, given `run`, which applies the weight as `form` does."""
        output = run(self.inputs.mT if self.from_left else self.inputs)
        if isinstance(self.form, Dense) and self.weight.ndim == 1:
            return output.squeeze(-1)
        return output.mT.contiguous() if self.from_left else output


def weighted_products(
    func: Any, args: Any, kwargs: Any, origins: WeightOrigins
) -> Iterator[tuple[Product, WeightOrigin, bool]]:
    """Each way to read a call as weight times input, with the origin and whether it is sure."""
    reader = _READERS.get(func)
    if reader is None and "grouped_mm" in function_name(func) and len(args) > 1:
        # Sorted rows, each stretch of them with a matrix of its own.
        def grouped(inputs: Tensor, matrices: Tensor, bias: None) -> Tensor:
            return func(inputs, matrices, *args[2:], **kwargs)

        if args[0].ndim == 2 and kwargs.get("bias") is None:
            yield from _routed(Product(args[0], args[1], None, Routed()), grouped, origins)
    if reader is None or kwargs.get("out") is not None:
        return
    for product in reader(*args, **{k: value for k, value in kwargs.items() if k != "out"}):
        origin = origins.of(product.weight)
        other = origins.of(product.inputs)
        if origin is None and product.weight.ndim > 1 and not (other and other.parameters):
            yield from _routed(product, product.form, origins)
        if origin and origin.transposes is not None and isinstance(product.form, Dense):
            # `x @ w.T` applies w, so that B has the shape of w.
            weight = origin.transposes
            base = origins.of(origin.transposes)
            if base and (base.is_root or not product.declared):
                product = product._replace(weight=weight, form=Dense(not product.form.transposed))
                origin = replace(base, within=origin.within)
        if not origin or not origin.parameters or not isinstance(product.inputs, Tensor):
            continue
        # A learned query that is repeated for each sample is no weight of one shape.
        if not (origin.spread and isinstance(product.form, Contraction)):
            yield product, origin, product.declared or other is None or other.spread


def _routed(
    product: Product, form: Any, origins: WeightOrigins
) -> Iterator[tuple[Product, WeightOrigin, bool]]:
    """The whole stack is the weight, so that B has a matrix for each of its own."""
    if (selection := origins.selection(product.weight)) and (origin := origins.of(selection.stack)):

        def route(inputs: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
            return form(inputs, selection.take(stack), bias)

        yield product._replace(weight=selection.stack, form=Routed(), route=route), origin, True


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Iterator[Product]:
    yield Product(input, weight, bias, Dense(False), declared=True)


def _matmul(*operands: Any, **named: Any) -> Iterator[Product]:
    first, second = (*operands, *named.values(), None)[:2]
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return
    stacked = Contraction("matmul", None, False), Contraction("matmul", None, True)
    yield Product(first, second, None, stacked[0] if second.ndim > 2 else Dense(second.ndim == 2))
    if first.ndim > 2:
        yield Product(second, first, None, stacked[1])
    else:
        yield Product(second, first, None, Dense(False), from_left=second.ndim > 1)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **factors: Any) -> Iterator[Product]:
    if all(factor == 1 for factor in factors.values()):
        yield Product(mat1, mat2, input, Dense(True))


def _einsum(equation: Any, *operands: Any) -> Iterator[Product]:
    tensors = operands[0] if operands and isinstance(operands[0], list | tuple) else operands
    if isinstance(equation, str) and len(tensors) == 2:
        yield from _either_way("einsum", equation, *tensors)


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Iterator[Product]:
    if isinstance(dims, list | tuple):
        dims = tuple(tuple(side) if isinstance(side, list) else side for side in dims)
    if not isinstance(dims, Tensor):
        yield from _either_way("tensordot", dims, a, b)


def _either_way(function: str, axes: Any, first: Tensor, second: Tensor) -> Iterator[Product]:
    yield Product(first, second, None, Contraction(function, axes, False))
    yield Product(second, first, None, Contraction(function, axes, True))


def _convolution(rank: int, transposed: bool) -> Callable[..., Iterator[Product]]:
    order = ["input", "weight", "bias", "stride", "padding"]
    order += ["output_padding", "groups", "dilation"] if transposed else ["dilation", "groups"]

    def read(*args: Any, **kwargs: Any) -> Iterator[Product]:
        given = dict(zip(order, args, strict=False)) | kwargs

        def sizes(name: str, default: int) -> Any:
            value = given.get(name, default)
            if isinstance(value, str):
                return value
            values = tuple(map(int, value)) if isinstance(value, list | tuple) else (int(value),)
            return values * (rank // len(values))

        window = sizes("stride", 1), sizes("padding", 0), sizes("dilation", 1)
        extra = sizes("output_padding", 0) if transposed else None
        form = Convolution(rank, *window, given.get("groups", 1), extra)
        yield Product(given["input"], given["weight"], given.get("bias"), form, declared=True)

    return read


_READERS: dict[Any, Callable[..., Iterator[Product]]] = {
    torch.nn.functional.linear: _linear,
    torch.einsum: _einsum,
    torch.tensordot: _tensordot,
    Tensor.__matmul__: _matmul,
    torch.linalg.matmul: _matmul,
    **{
        getattr(owner, name): _addmm if name == "addmm" else _matmul
        for owner in (torch, Tensor)
        for name in ("matmul", "mm", "bmm", "mv", "addmm")
    },
    **{
        getattr(torch, f"conv{'_transpose' * transposed}{rank}d"): _convolution(rank, transposed)
        for rank in (1, 2, 3)
        for transposed in (False, True)
    },
}
