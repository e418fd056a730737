"""Calling a model, editing a module's arguments and results, and wrapping its `forward`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.streams import global_streams_restored
from fa_runner.torch_compat import buffers, hook_tables, hooks

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_SYNONYMS = {
    **{f"{side}{name}": name for name in ("add", "sub", "mul", "pow") for side in "ir"},
    **dict.fromkeys(("truediv", "itruediv", "rtruediv", "idiv", "rdiv"), "div"),
}


def as_arguments(inputs: Any) -> Arguments:
    """A tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    # A named tuple, such as a PackedSequence, is one argument.
    return (tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)), {}


def caller(network: Callable[..., Any]) -> Callable[[Any], Any]:
    def call(inputs: Any) -> Any:
        args, kwargs = as_arguments(inputs)
        return network(*args, **kwargs)

    return call


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


def with_first_input(args: tuple[Any, ...], kwargs: dict[str, Any], new: Tensor) -> Arguments:
    """Replaces it wherever it is passed, as self-attention passes one tensor three times."""
    old = first_input(args, kwargs)
    return (
        tuple(new if value is old else value for value in args),
        {key: new if value is old else value for key, value in kwargs.items()},
    )


def on_first_input(forward: Callable[..., Any], new: Tensor, args: Any, kwargs: Any) -> Any:
    """Calls `forward` with `new` in the first input's place."""
    if len(args) == 1 and not kwargs:
        return forward(new)
    args, kwargs = with_first_input(args, kwargs, new)
    return forward(*args, **kwargs)


def map_first_output(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(output, Tensor):
        return change(output)
    if type(output) is tuple and output and isinstance(output[0], Tensor):
        return change(output[0]), *output[1:]
    return output


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in(vars(value))


def function_name(func: Any) -> str:
    """The same for `F.relu`, `torch.relu`, `Tensor.relu_` and, likewise, an operator's forms."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
    return _SYNONYMS.get(name.strip("_"), name.strip("_"))


def spellings_of(name: str) -> tuple[str, ...]:
    """The inverse of `function_name`, for code that the compiler has to follow."""
    names = [name, *(other for other, meant in _SYNONYMS.items() if meant == name)]
    return tuple(form.format(it) for it in names for form in ("{}", "{}_", "_{}", "__{}__"))


def alias(tensor: Tensor) -> Tensor:
    """What an `autograd.Function` returns in place of its input, so that in-place ops may follow.

    The compiler refuses aliases, and optimises the copy away.
    """
    return tensor.clone() if torch.compiler.is_compiling() else tensor.detach()


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In a small step, calls that do nothing add up to a tenth of the time."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def autocast_now(device: torch.device) -> tuple[str, torch.dtype, bool]:
    """The arguments with which `torch.autocast` would set what is in force."""
    kind = "cpu" if device.type == "meta" else device.type
    return kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """For arithmetic that a hook does on its own account, inside the user's autocast region."""
    kind = tensor.device.type
    is_on = not tensor.is_meta and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


@contextmanager
def full_precision(tensor: Tensor) -> Iterator[None]:
    """With neither autocast nor TF32, which cuDNN uses unless it is told not to."""
    backends: Any = torch.backends
    kinds = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn) * tensor.is_cuda
    rounding = [kind for kind in kinds if kind.fp32_precision == "tf32"]
    for kind in rounding:
        kind.fp32_precision = "ieee"
    try:
        with without_autocast(tensor):
            yield
    finally:
        for kind in rounding:
            kind.fp32_precision = "tf32"


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Code inside leaves the model's buffers and the global random streams as they were."""
    device = next(model.parameters()).device
    with copied_buffers(map(buffers, model.modules())), global_streams_restored(device):
        yield


@contextmanager
def copied_buffers(tables: Iterable[dict[str, Any]]) -> Iterator[None]:
    # Swapped, not copied back: a graph that is waiting for its backward pass may hold them.
    originals = [(own, dict(own)) for own in tables if own]
    for own, kept in originals:
        own.update({name: it.detach().clone() for name, it in kept.items() if it is not None})
    try:
        yield
    finally:
        for own, kept in originals:
            own.update(kept)


Wrapper = Callable[..., Any]  # called as wrapper(forward, *args, **kwargs), in place of forward


class WrappedForward:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own = vars(module).get("forward")
        self.wrappers: list[Wrapper] = []
        self._pre_hooks, self._hooks = hook_tables(module)

    @property
    def __signature__(self) -> inspect.Signature:
        """That of the real `forward`. Hugging Face's Trainer picks a data set's columns by it."""
        return inspect.signature(self.own or partial(type(self.module).forward, self.module))

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it."""
        return type(self.module).forward.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Reading the lengths makes a compiled graph check them before it is used again.
        len(self._pre_hooks)
        len(self._hooks)
        return self._chain(*args, **kwargs)

    def link(self) -> None:
        """After `wrappers` has changed."""
        chain: Callable[..., Any] = self._call_forward
        for wrapper in self.wrappers:
            if wrapper is not _unchanged:
                chain = partial(wrapper, chain)
        self._chain = chain

    def _call_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.own:
            return self.own(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


class ForwardWrap:
    """Puts `wrapper` round a module's `forward` until `remove()`. Hooks can be skipped."""

    def __init__(self, module: nn.Module, wrapper: Wrapper, innermost: bool = False) -> None:
        wrapped = vars(module).get("forward")
        if not isinstance(wrapped, WrappedForward):
            wrapped = module.forward = WrappedForward(module)
        self._wrapped = wrapped
        self._wrapper = wrapper
        wrapped.wrappers.insert(0 if innermost else len(wrapped.wrappers), wrapper)
        wrapped.link()

    def remove(self) -> None:
        wrapped = self._wrapped
        wrapped.wrappers.remove(self._wrapper)
        wrapped.link()
        # If other code has wrapped `forward` since, ours stays inside it and does nothing.
        if not wrapped.wrappers and vars(wrapped.module).get("forward") is wrapped:
            del wrapped.module.forward
            if wrapped.own:
                wrapped.module.forward = wrapped.own


def show_hooks_to_compiler(modules: Iterable[nn.Module]) -> list[ForwardWrap]:
    """Keeps a compiled graph that lacks these modules' hooks from running in their place.

    By default torch.compile reuses a graph for any module of the same class, whatever hooks it has
    gained. It does notice a `forward` that is the module's own.
    """
    return [ForwardWrap(module, _unchanged) for module in modules if not wrappers_of(module)]


def _unchanged(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def wrappers_of(module: nn.Module) -> list[Wrapper]:
    return module.forward.wrappers if isinstance(module.forward, WrappedForward) else []


def is_watched(module: nn.Module) -> bool:
    return isinstance(module.forward, WrappedForward) or len(hooks(module)) > 0


def has_users_hook(module: nn.Module) -> bool:
    return not all(map(_is_our_hook, hooks(module)))


def has_our_hook(module: nn.Module) -> bool:
    return any(map(_is_our_hook, hooks(module)))


def _is_our_hook(hook: Callable[..., Any]) -> bool:
    function = getattr(hook, "func", hook)
    return str(getattr(function, "__module__", "")).startswith("fa_runner.")
