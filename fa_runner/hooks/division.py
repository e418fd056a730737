"""Which of a model's weights and modules belong to which part, as a pass uses them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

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
        self._part = 0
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

    def parts_of(self, name: str) -> set[int]:
        """A tensor that the example has not used, such as an expert's, goes with its neighbours."""
        if name in self.names:
            return self.names[name]
        return {next(self._within[it] for it in _prefixes(name) if it in self._within)}

    @torch.no_grad()
    def _follow_pass(self, model: nn.Module, example: Tensor) -> None:
        self._part = 0
        with ExitStack() as stack:
            stack.enter_context(calls.untouched(model))
            for part, port in enumerate(self.cuts, 1):
                hook = hook_port(model, port, partial(self._at_cut, part), always=True)
                stack.callback(hook.remove)
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    wrap = calls.ForwardWrap(module, partial(self._at_module, module))
                    stack.callback(wrap.remove)
            with _Uses(model, lambda name: self.names[name].add(self._part)):
                model(example)

    def _at_cut(self, part: int, tensor: Tensor) -> Tensor:
        self._part = part
        return tensor

    def _at_module(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        first = self._part
        output = forward(*args, **kwargs)
        self.modules[module].update(range(first, self._part + 1))
        if self._part != first:
            self.cut_modules.add(module)
        return output


class _Uses(TorchDispatchMode):
    """Tells `note` the name of each parameter and buffer that an operation reads."""

    def __init__(self, model: nn.Module, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note
        self._names: dict[int, list[str]] = defaultdict(list)  # by address
        parameters = model.named_parameters(remove_duplicate=False)
        for name, tensor in (*parameters, *model.named_buffers(remove_duplicate=False)):
            if _has_address(tensor):
                self._names[tensor.data_ptr()].append(name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = func.overloadpacket.__name__
        if not (operation.startswith("new_") or operation.endswith("_like")):  # which read no value
            for tensor in filter(_has_address, calls.tensors_in((args, kwargs))):
                for name in self._names.get(tensor.data_ptr(), ()):
                    self._note(name)
        return func(*args, **(kwargs or {}))


def _has_address(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _prefixes(name: str) -> Iterator[str]:
    """The modules that hold it, from the nearest to the model itself."""
    while name:
        name = name.rpartition(".")[0]
        yield name
