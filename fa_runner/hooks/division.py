"""Which of a model's weights and modules belong to which part, as a pass uses them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.graph.dataflow import Port
from fa_runner.graph.ports import hook_port
from fa_runner.layers import calls
from fa_runner.torch_compat import TorchDispatchMode


class Division:
    """Part k lies between `cuts[k − 1]` and `cuts[k]`. It is found by two passes on `example`."""

    def __init__(self, model: nn.Module, cuts: Sequence[Port], example: Tensor) -> None:
        self.cuts = cuts
        self.names: dict[str, set[int]] = defaultdict(set)  # the parts that use each named tensor
        self.modules: dict[nn.Module, set[int]] = defaultdict(set)  # those in which each runs
        self.cut_modules: set[nn.Module] = set()  # those with a cut inside
        # Of each tensor that goes round a cut to the output: the parts that make and read it.
        self.bypasses: set[tuple[int, int]] = set()
        modes = {module: module.training for module in model.modules()}
        self._follow_pass(model, example)
        try:
            self._follow_pass(model.eval(), example)
        finally:
            for module, training in modes.items():
                module.training = training
        self._within: dict[str, int] = {}  # by module, the first part that uses a tensor of it
        for name, parts in self.names.items():
            for prefix in _prefixes(name):
                self._within.setdefault(prefix, min(parts))

    @property
    def may_reread_inputs(self) -> bool:
        """Whether a later part can see the model's inputs, as to make a mask of them."""
        return any(type(it).forward is not nn.Sequential.forward for it in self.cut_modules)

    def parts_of(self, name: str) -> set[int]:
        """A tensor that the example has not used, such as an expert's, goes with its neighbours."""
        if name in self.names:
            return self.names[name]
        return {next(self._within[it] for it in _prefixes(name) if it in self._within)}

    @torch.no_grad()
    def _follow_pass(self, model: nn.Module, example: Tensor) -> None:
        with ExitStack() as stack:
            stack.enter_context(calls.untouched(model))
            uses = _Uses(model, self.names)
            for port in self.cuts:
                stack.callback(hook_port(model, port, uses.at_cut, always=True).remove)
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    wrap = calls.ForwardWrap(module, partial(self._at_module, uses, module))
                    stack.callback(wrap.remove)
            with uses:
                output = model(example)
            self.bypasses |= uses.bypasses_to(output)

    def _at_module(
        self,
        uses: "_Uses",
        module: nn.Module,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        first = uses.part
        output = forward(*args, **kwargs)
        self.modules[module].update(range(first, uses.part + 1))
        if uses.part != first:
            self.cut_modules.add(module)
        return output


class _Made(NamedTuple):
    """Of a tensor that depends on weights."""

    part: int
    bypasses: frozenset[tuple[int, int]] = frozenset()  # on the way to it


class _Uses(TorchDispatchMode):
    """Follows one pass. `parts` gets the parts that read each parameter and buffer, by its name."""

    def __init__(self, model: nn.Module, parts: dict[str, set[int]]) -> None:
        super().__init__()
        self.part = 0
        self._parts = parts
        self._made: dict[int, _Made | None] = {}  # by the address of the storage
        self._names: dict[int, list[str]] = defaultdict(list)  # by the tensor's own address
        parameters = model.named_parameters(remove_duplicate=False)
        for name, tensor in (*parameters, *model.named_buffers(remove_duplicate=False)):
            if _has_address(tensor):
                self._names[tensor.data_ptr()].append(name)
        self._weights = set(map(_storage_of, filter(_has_address, model.parameters())))

    def at_cut(self, tensor: Tensor) -> Tensor:
        self.part += 1
        self._made[_storage_of(tensor)] = _Made(self.part, self.bypasses_to(tensor))
        return tensor

    def bypasses_to(self, value: Any) -> frozenset[tuple[int, int]]:
        return frozenset().union(*(made.bypasses for made in self._makers_of(value)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = func.overloadpacket.__name__
        reads_no_value = operation.startswith("new_") or operation.endswith("_like")
        given = [] if reads_no_value else _tensors_in((args, kwargs))
        for tensor in given:
            for name in self._names.get(tensor.data_ptr(), ()):
                self._parts[name].add(self.part)
        makers = self._makers_of(given)
        made = None
        if makers or not self._weights.isdisjoint(map(_storage_of, given)):
            new = {(it.part, self.part) for it in makers if it.part != self.part}
            made = _Made(self.part, self.bypasses_to(given) | new)
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            places = set(map(_storage_of, _tensors_in(result))) - self._weights
            self._made |= dict.fromkeys(places, made)
        return result

    def _makers_of(self, value: Any) -> list[_Made]:
        return list(filter(None, (self._made.get(_storage_of(it)) for it in _tensors_in(value))))


def _tensors_in(value: Any) -> list[Tensor]:
    return list(filter(_has_address, calls.tensors_in(value)))


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _has_address(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _prefixes(name: str) -> Iterator[str]:
    """The modules that hold it, from the nearest to the model itself."""
    while name:
        name = name.rpartition(".")[0]
        yield name
