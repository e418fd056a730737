"""Cutting an unedited model into pieces that can be called one at a time.

A model's `forward` is Python, which cannot be entered in the middle. So one real pass is recorded
as a list of steps, and the list is cut. With a cut after the ReLU,

    def forward(self, x):
        return self.fc2(F.relu(self.fc1(x.flatten(1))))

gives the pieces [flatten, fc1, relu] and [fc2]. A module that holds no cut can be one step, which
calls the real module with its hooks. Sizes and branches are those of the recorded batch, so a piece
serves only inputs of that shape, and raises if its input would have taken another branch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fa_runner.errors import SetupError
from fa_runner.graph.dataflow import Dataflow, Port
from fa_runner.graph.ports import hook_port
from fa_runner.graph.steps import Buffer, Step, Value, mapped
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.layers.weight_origin import FunctionalWeight
from fa_runner.streams import position, torch_generators
from fa_runner.torch_compat import buffers, hooks, map_leaves, map_tensors, unseen_by_modes, version

# These hand a tensor's value to Python, which may branch on it.
_READERS = {
    "bool",
    "int",
    "float",
    "index",
    "item",
    "tolist",
    "numpy",
    "array",
    "equal",
    "allclose",
}


class Uncuttable(SetupError):
    """The message completes "…, because"."""


class Piece:
    """The steps from one cut to the next, after which it is named."""

    def __init__(self, device: torch.device) -> None:
        self.name = "output"
        self.steps = list[Step]()
        self.inputs: dict[Value, Tensor] = {}  # as they were recorded
        self.given: Any = None
        self.output: Any = None
        self.buffer_tables: dict[int, dict[str, Any]] = {}
        self.random_states = {it: it.get_state() for it in torch_generators(device)}
        self.positions = {it: position(it) for it in self.random_states}
        self.draws = self.changes_input = self.has_side_inputs = False
        self.obstacle: str | None = None
        self._first_inputs: dict[Value, Tensor] = {}

    def __call__(self, inputs: Any) -> Any:
        """The first piece takes the model's inputs, or the first of them."""
        values = self._first_inputs | self.inputs
        inputs = {**self.given, **inputs} if isinstance(inputs, Mapping) else inputs
        for value, tensor in zip(self.inputs, calls.tensors_in(inputs), strict=False):
            if tensor.shape != value.shape:
                raise SetupError(
                    f"Block '{self.name}' serves the present batch, so it takes the shape "
                    f"{tuple(value.shape)} and not {tuple(tensor.shape)}."
                )
            values[value] = tensor.clone() if self.changes_input else tensor
        for step in self.steps:
            if self.obstacle and not values.keys() >= set(step.reads):
                continue  # one of the model's other outputs, which will be None
            if not step.run(values):
                raise SetupError(
                    f"Block '{self.name}' branches on its input's values, so it cannot be run on "
                    "other values than those of the model's own pass."
                )
        if isinstance(self.output, Value):
            return values[self.output]
        return map_leaves(lambda it: values.get(it) if isinstance(it, Value) else it, self.output)

    @contextmanager
    def drawing_as_recorded(self) -> Iterator[None]:
        """A call inside has the recorded dropout masks, and leaves torch's streams as they were."""
        with ExitStack() as restored:
            for generator, state in self.random_states.items() if self.draws else ():
                restored.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield

    @property
    def serves_any_batch(self) -> bool:
        """Of its shape: it has kept no tensor, answer, dropout mask or statistic of that pass."""
        if self.obstacle or self.has_side_inputs or self.draws or self.buffer_tables:
            return False
        has_answers = any(step.answer is not None for step in self.steps)
        return not (has_answers or list(calls.tensors_in([step.arguments for step in self.steps])))

    def drop_inputs(self) -> None:
        """Frees the recorded ones."""
        self.inputs.update(dict.fromkeys(self.inputs, torch.empty(0)))
        self.given = None

    def modules(self) -> list[nn.Module]:
        return [step.function for step in self.steps if isinstance(step.function, nn.Module)]

    def parameters(self) -> list[nn.Parameter]:
        given = calls.tensors_in([step.arguments for step in self.steps])
        own = (tensor for tensor in given if isinstance(tensor, nn.Parameter))
        return list(dict.fromkeys([*(p for m in self.modules() for p in m.parameters()), *own]))


class Cutter(TorchFunctionMode):
    """Records one pass. Each of the `whole` modules is one step.

    `lasting` pieces hold no tensor of the recorded batch, not even a mask. They are not called, but
    run by `replay.py`.
    """

    def __init__(
        self, model: nn.Module, flow: Dataflow, whole: Iterable[nn.Module], lasting: bool = False
    ) -> None:
        super().__init__()
        self._lasting = lasting
        self._model = model
        self._flow = flow
        self._whole = list(whole)
        self._device = next(model.parameters()).device
        self._values: Any = WeakTensorKeyDictionary()
        self._pieces: list[Piece] = []
        self._entered: list[tuple[nn.Module, Step | None]] = []  # the whole modules that run now

    def cut(
        self, inputs: Any, ports: Iterable[Port], forward: Callable[[Any], Any] | None = None
    ) -> list[Piece]:
        """The last piece leads from the last port to the model's output, and may have an obstacle.

        The pass moves the model's buffers and the random streams, as any other does.
        `forward` makes it, if that is not to be a call of the model.
        """
        tables = (buffers(module) for module in self._model.modules())
        self._buffers = {id(t): Buffer(table, k) for table in tables for k, t in table.items()}
        torch.clear_autocast_cache()
        self._autocast = calls.autocast_now(self._device)
        interception = self._flow.interception
        with ExitStack() as undo, torch.enable_grad():
            for handle in self._hooks(ports):
                undo.callback(handle.remove)
            interception.recorder = self._run_weight
            undo.callback(setattr, interception, "recorder", None)
            inputs = self._begin(map_tensors(lambda it: it.detach().clone(), inputs))
            with self:
                output = (forward or calls.caller(self._model))(inputs)
            self._end(map_leaves(partial(self._stand_for, []), output))
        for piece in self._pieces[:-1]:
            if piece.obstacle:
                raise Uncuttable(piece.obstacle)
        return self._pieces

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._entered:
            return func(*args, **(kwargs or {}))
        piece = self._pieces[-1]
        name = calls.function_name(func)
        before = piece.obstacle, piece.has_side_inputs
        step = self._step(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        is_reader = name in _READERS and not isinstance(result, Tensor)  # unlike `x.float()`
        step.answer = result if is_reader else None
        made = list(calls.tensors_in(result))
        if not (made or name in ("setitem", "register_hook") or step.answer is not None):
            piece.obstacle, piece.has_side_inputs = before  # it has only asked for a size or a type
        elif args and (name.startswith("new_") or name.endswith("_like")):  # and so have these
            piece.obstacle, piece.has_side_inputs = before
            like = args[0].detach()
            if self._lasting:
                like = like.new_zeros(()).expand(like.shape)
            self._add(self._step(func, (like, *args[1:]), kwargs or {}), result)
        else:
            self._add(step, result)
        return result

    def _hooks(self, ports: Iterable[Port]) -> list[Any]:
        handles = []
        for module in self._whole:
            inside = self._is_inside_hooks(module)
            handles += [
                module.register_forward_pre_hook(self._enter, prepend=not inside, with_kwargs=True),
                module.register_forward_hook(self._leave, prepend=inside),
            ]
        cuts = [hook_port(self._model, p, partial(self._cut, p.name), first=True) for p in ports]
        return handles + cuts

    def _is_inside_hooks(self, module: Any) -> bool:
        """A hook may read or keep the state of a pass, so lasting pieces record what it does.

        Those of `weight_norm` and the like set the module's weight, and stay with it.
        """
        if not (self._lasting and isinstance(module, nn.Module)):
            return False
        return not any(type(it).__module__.startswith("torch.nn.utils") for it in hooks(module))

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._entered.append((module, None))
        if len(self._entered) == 1:
            step = self._step(module, args, kwargs)
            step.skips_hooks = self._is_inside_hooks(module)
            self._entered[0] = module, step

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if step := self._entered[-1][1]:
            self._add(step, output)
        self._entered.pop()

    def _run_weight(self, weight: FunctionalWeight, *args: Any) -> Tensor:
        """It is a step of its own, since no interception will be there to find it again."""
        enclosures = self._flow.interception.enclosures
        outer = self._entered[:1]
        around = [enclosures[m] for module, _ in outer for m in module.modules() if m in enclosures]
        if not any(weight in it.functionals for it in around) and (outer or weight.route):
            name = min(weight.origin.parameters)
            raise Uncuttable(f"'{name}' is chosen or applied outside the module that has it")
        self._enter(weight.run, args, {})  # type: ignore[arg-type]
        self._leave(weight, args, output := weight.run(*args))
        return output

    def _step(self, function: Any, args: Any, kwargs: Any) -> Step:
        reads: list[Value] = []
        modes: list[Callable[[], Any]] = [] if torch.is_grad_enabled() else [torch.no_grad]
        if (autocast := calls.autocast_now(self._device)) != self._autocast:
            modes.append(partial(torch.autocast, *autocast))
        return Step(function, mapped(partial(self._stand_for, reads), (args, kwargs)), reads, modes)

    def _add(self, step: Step, result: Any) -> None:
        piece = self._pieces[-1]
        follows_cut = any(value.follows_cut for value in step.reads)
        self._recompute(step.reads)
        piece.steps.append(step)
        for tensor in calls.tensors_in(result):
            step.results.append(Value(piece, tensor, step, follows_cut))
            if not isinstance(tensor, nn.Parameter) and id(tensor) not in self._buffers:
                self._values[tensor] = step.results[-1]

    def _stand_for(self, reads: list[Value], item: Any) -> Any:
        """What takes the place of one argument in a step."""
        if not isinstance(item, Tensor):
            return item
        piece = self._pieces[-1]
        value = self._values.get(item)
        if id(item) in self._buffers:
            table = self._buffers[id(item)].table
            piece.buffer_tables[id(table)] = table
            return self._buffers[id(item)]
        # A mode sees the inside of an `autograd.Function`, under `no_grad`, but not its backward.
        if item.grad_fn and (value is None or (value.step and torch.no_grad in value.step.modes)):
            piece.obstacle = f"{item.grad_fn.name()} is applied outside any module of its own"
        if value is None:
            return item
        if (earlier := value.piece()) and earlier is not piece:
            piece.has_side_inputs = True
            if not (item.requires_grad or self._lasting):  # such as a mask
                return item
            if item.requires_grad and value.follows_cut:
                piece.obstacle = f"a tensor of block '{earlier.name}' skips the next tap"
        reads.append(value)
        return value

    def _recompute(self, reads: list[Value]) -> None:
        """Repeats what an earlier piece made from weights alone, such as an attention bias."""
        piece = self._pieces[-1]
        for value in reads:
            if self._lasting and not value.is_differentiable:
                continue
            is_earlier = value.piece() is not piece and not value.follows_cut
            if is_earlier and value.step and value.step not in piece.steps:
                self._recompute(value.step.reads)
                piece.steps.append(value.step)

    def _cut(self, name: str, tensor: Tensor) -> Tensor:
        if self._entered:
            raise Uncuttable(f"tap '{name}' lies inside a module that has no submodules")
        with unseen_by_modes():
            self._pieces[-1].name = name
            self._end(self._stand_for([], tensor))
            return self._begin(tensor.detach().requires_grad_().clone())

    def _begin(self, inputs: Any) -> Any:
        piece = Piece(self._device)
        follows_cut = bool(self._pieces)
        for tensor in calls.tensors_in(inputs):
            self._values[tensor] = value = Value(piece, tensor, None, follows_cut)
            piece.inputs[value] = tensor
        self._pieces.append(piece)
        piece.given = inputs
        piece._first_inputs = self._pieces[0].inputs
        return inputs

    def _end(self, output: Any) -> None:
        piece = self._pieces[-1]
        piece.output = output
        piece.changes_input = any(map(version, piece.inputs.values()))
        piece.draws = any(position(it) != before for it, before in piece.positions.items())
        tables = (buffers(inner) for module in piece.modules() for inner in module.modules())
        piece.buffer_tables |= {id(table): table for table in tables if table}
        if self._lasting:
            piece.drop_inputs()


def smallest_modules(
    model: nn.Module, layers: Iterable[Layer], ports: list[Port]
) -> list[nn.Module]:
    """The layers and the modules without submodules. Larger ones may take a mutable cache."""
    opened = {name for p in ports if p.call for name in (p.module, *p.call.entered)}
    found = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention) or next(module.children(), None) is None
        if name and name not in opened and not isinstance(module, torch.jit.ScriptModule)
    ]
    own = (layer.module for layer in layers if not isinstance(layer.module, FunctionalWeight))
    return [module for module in dict.fromkeys([*found, *own]) if module is not model]
