"""Reading a call of a function as a weight that is applied to an input."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_runner.layers.calls import function_name
from fa_runner.layers.forms import Contraction, Convolution, Dense, Routed
from fa_runner.layers.origins import Origin, Origins


class Product(NamedTuple):
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    form: Dense | Convolution | Contraction | Routed
    declared: bool = False  # the function itself says which operand is the weight
    from_left: bool = False  # the weight acts on the input's columns
    route: Callable[..., Tensor] | None = None  # this call's map, if the form is `Routed`

    def laid_out(self, run: Callable[[Tensor], Tensor]) -> Tensor:
        """The function's result, from one that computes `form`."""
        output = run(self.inputs.mT if self.from_left else self.inputs)
        if isinstance(self.form, Dense) and self.weight.ndim == 1:
            return output.squeeze(-1)
        return output.mT.contiguous() if self.from_left else output


def weighted_products(
    func: Any, args: Any, kwargs: Any, origins: Origins
) -> Iterator[tuple[Product, Origin, bool]]:
    """Also the weight's origin, and whether the other operand is sure to be an input."""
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
        origin, other = origins.of(product.weight), origins.of(product.inputs)
        if origin is None and product.weight.ndim > 1 and not (other and other.parameters):
            yield from _routed(product, product.form, origins)
        if origin and origin.transposes is not None and isinstance(product.form, Dense):
            # `x @ w.T` applies w, so that B has the shape of w.
            weight, base = origin.transposes, origins.of(origin.transposes)
            if base and (base.is_root or not product.declared):
                product = product._replace(weight=weight, form=Dense(not product.form.transposed))
                origin = replace(base, within=origin.within)
        if not origin or not origin.parameters or not isinstance(product.inputs, Tensor):
            continue
        # A learned query that is repeated for each sample is no weight of one shape.
        if not (origin.spread and isinstance(product.form, Contraction)):
            yield product, origin, product.declared or other is None or other.spread


def _routed(
    product: Product, form: Any, origins: Origins
) -> Iterator[tuple[Product, Origin, bool]]:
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
