"""Keeping the activities of a `PassRule`'s passes, and letting it change them or add tangents."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_runner.errors import SetupError, require_choice
from fa_runner.graph.ports import hook_output, hook_port
from fa_runner.hooks.context import Context
from fa_runner.hooks.families.heads import HeadFamily
from fa_runner.hooks.padding import real_units
from fa_runner.hooks.stop_gradient import boundary
from fa_runner.layers.adapted import Adapted
from fa_runner.layers.base import Layer, MatrixLayer
from fa_runner.layers.calls import ForwardWrap, first_input
from fa_runner.layers.fused.recurrent import UnfusedCell, UnfusedRecurrence
from fa_runner.layers.fused.unfuse import UnfusedForward
from fa_runner.planning.plan import Plan
from fa_runner.planning.taps import LayerTap, Tap, layer_tap
from fa_runner.rules.pass_rule import AtTap, Offsets, Product
from fa_runner.rules.tap_rule import Site


class Entry(NamedTuple):
    """Where a signal for an activity enters the graph."""

    tensor: Tensor
    real: Tensor | None = None  # which parts of it are no padding
    layer: Layer | None = None  # None at a tap


class Activities:
    def __init__(self, family: HeadFamily) -> None:
        self._family = family
        self._model = family.context.model
        # Taps after functions, and functional weights, are found only while autograd is on.
        plan = family.context.plan
        self.needs_graph = any(tap.port.call for tap in family.taps) or (
            family.rule.per_layer and any(node.port and node.port.call for node in plan.flow.nodes)
        )
        served = (ly for ly in plan.flow.called if plan.assignment[ly.name] is family.rule)
        hidden = [layer for layer in served if layer.name not in plan.output_layers]
        self.layer_taps = [layer_tap(plan.flow, ly) for ly in hidden if family.rule.per_layer]
        self.start(None, on=False)

    def layer_sites(self) -> list[Site]:
        """What a per-layer rule has in place of taps."""
        flow = self._family.context.plan.flow
        outputs = self._family.readout.outputs
        shapes = {node.layer: node.shape for node in flow.nodes}
        return [
            Site(t.layer.name, (t.reading.shape if t.reading else shapes[t.layer])[1:], outputs)
            for t in self.layer_taps
        ]

    def start(self, at_tap: AtTap | None, offsets: Offsets = None, on: bool = True) -> None:
        self._on = on
        self._at_tap = at_tap
        self._offsets = offsets or {}
        for name in self._offsets:
            require_choice("layer", name, [tap.layer.name for tap in self.layer_taps])
        self.logits: Tensor | None = None
        self.activities: dict[str, Tensor] = {}
        self.entries: dict[str, Entry] = {}

    def install_before(self) -> list[Any]:
        taps = self._family.taps
        handles = [hook_port(self._model, t.port, partial(self._keep, t)) for t in taps]
        return handles + [handle for tap in self.layer_taps for handle in self._hook_layer(tap)]

    def install_after(self) -> list[Any]:
        taps = self._family.taps
        last = self._model.get_submodule(self._family.readout.module)
        handles = [hook_port(self._model, t.port, partial(self._change, t.name)) for t in taps]
        return [*handles, hook_output(last, self._keep_logits)]

    def _hook_layer(self, tap: LayerTap) -> list[Any]:
        return [
            hook_port(self._model, port, partial(change, tap))
            if port
            else hook_output(tap.layer.module, partial(change, tap))
            for port, change in ((tap.entry, self._enter), (tap.reading, self._read))
        ]

    def _keep(self, tap: Tap, activity: Tensor) -> Tensor:
        if self._on:
            real = real_units(tap, activity.shape, self._family.state.latest.given.mask)
            self.activities[tap.name] = activity
            self.entries[tap.name] = Entry(activity, real)
        return activity

    def _change(self, name: str, activity: Tensor) -> Tensor:
        return self._at_tap(name, activity) if self._on and self._at_tap else activity

    def _keep_logits(self, logits: Tensor) -> Tensor:
        self.logits = logits if self._on else None
        return logits

    @torch.compiler.disable
    def _enter(self, tap: LayerTap, tensor: Tensor) -> Tensor:
        self._family.state.require_whole_model("Layer", tap.layer.name)
        if not self._on:
            return tensor
        if tap.layer.name in self._offsets:
            tensor = tensor + self._offsets[tap.layer.name]
        real = self._family.context.real_rows(tap.layer, tensor)
        name = _next_key(tap.layer.name, self.entries)
        state = self._family.state
        self.entries[name] = Entry(tensor, real, tap.layer)
        context = self._family.context
        if context.promises.sees_only_logits or not (state.active and tensor.requires_grad):
            return tensor.detach()
        marked = boundary(tensor)
        context.blocker.watch(name, marked)  # so that a penalty gets through
        return marked

    def _read(self, tap: LayerTap, tensor: Tensor) -> Tensor:
        if not self._on:
            return tensor
        if stage := self._family.context.stage:
            tensor = stage.passed_up(tensor)
        name = _next_key(tap.layer.name, self.activities)
        self.activities[name] = tensor.detach().clone()
        return self._change(name, tensor)


@contextmanager
def keeping_products(layers: Sequence[Layer], context: Context) -> Iterator[dict[str, Product]]:
    """The product of each of these layers that is trained, from the pass that is made inside."""
    found: dict[str, Product] = {}

    def keep(layer: MatrixLayer, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        inputs = first_input(args, kwargs).detach()
        outputs = output.detach()
        bias = 0 if layer.bias is None else layer.bias.detach().view(layer.groups, 1, -1)
        rows = [layer.input_rows(inputs), layer.output_rows(outputs) - bias]
        if (real := context.real_rows(layer, outputs)) is not None:
            rows = [it * layer.output_rows(real.expand_as(outputs))[..., :1] for it in rows]
        matrix = layer.as_matrix(layer.weight.detach())
        found[layer.name] = Product(layer.weight, matrix, rows[0], rows[1], layer.as_weight)

    with ExitStack() as hooks:
        for layer in layers:
            assert isinstance(layer, MatrixLayer)
            if layer.weight.requires_grad and not context.is_elsewhere(layer.weight):
                hook = partial(keep, layer)
                module = layer.module
                hooks.enter_context(
                    module.register_forward_hook(hook, prepend=True, with_kwargs=True)
                )
        yield found


def require_products(name: str, layers: Sequence[Layer], plan: Plan) -> None:
    uses = Counter(node.layer.weight_identity for node in plan.flow.nodes if node.layer)
    for layer in layers:
        if isinstance(layer, Adapted):
            raise SetupError(
                f"{name} changes each hidden layer's own weight, and under LoRA that of "
                f"'{layer.name}' is frozen. Use another rule, or no LoRA."
            )
        is_plain = isinstance(layer, MatrixLayer) and not (layer.computed or layer.routed)
        if not is_plain or uses[layer.weight_identity] > 1 or not layer.weight.is_leaf:
            raise SetupError(
                f"{name} needs each hidden layer to be one stored matrix or convolution that is "
                f"applied once in a pass, and '{layer.name}' is not. "
                "Use another rule, such as DFA."
            )


def _next_key(name: str, used: Mapping[str, Any]) -> str:
    """A layer that is called again, as in a recurrence, has an activity for each call."""
    return f"{name}#{len(used)}" if name in used else name


def fused_recurrences(model: nn.Module, plan: Plan) -> list[UnfusedForward]:
    """An unfused form of each recurrent module that keeps PyTorch's kernel in training."""
    opened = {p for layer in plan.detached_layers() for p in layer.weight_parameters()}
    return [
        UnfusedRecurrence(name, m) if isinstance(m, nn.RNNBase) else UnfusedCell(name, m)
        for name, m in model.named_modules()
        if isinstance(m, nn.RNNBase | nn.RNNCellBase) and opened.isdisjoint(m.parameters())
    ]


@contextmanager
def carrying_tangents(layers: Sequence[Layer], fused: Sequence[UnfusedForward]) -> Iterator[None]:
    """Makes forward-mode passes possible, and spares them products with zero weight tangents."""
    tangents: list[Tensor | None] = []

    def take(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        value, tangent = forward_ad.unpack_dual(args[0]) if args else (None, None)
        tangents.append(tangent)
        return args if tangent is None else (value, *args[1:])

    def give(layer: Layer, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if (tangent := tangents.pop()) is None:
            return output
        return forward_ad.make_dual(output, layer.apply(tangent, layer.weight.detach()))

    with ExitStack() as stack:
        # The fused kernels of attention and recurrence have no forward-mode derivative.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for unfused in fused:
            stack.callback(ForwardWrap(unfused.module, unfused.in_steps).remove)
        for layer in layers:
            if type(module := layer.module) in (nn.Linear, nn.Conv2d):
                stack.enter_context(module.register_forward_pre_hook(take))
                stack.enter_context(
                    module.register_forward_hook(partial(give, layer), prepend=True)
                )
        yield
