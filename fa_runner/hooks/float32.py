"""Keeping the passes of a rule with `needs_float32` in float32, or refusing the model.

Autocast and TF32 can be turned off for a pass. Weights of 16 bits cannot be mended like that: the
small steps that such a rule makes in them, or in the activities, would be rounded away.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from fa_runner.errors import SetupError, listing
from fa_runner.graph.dataflow import Dataflow
from fa_runner.hooks.context import Context
from fa_runner.layers import calls
from fa_runner.rules.base import Rule

_ROUNDING = frozenset({torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2})


def require_float32_weights(rule: Rule, named: Iterable[tuple[str, Tensor]]) -> None:
    if rounded := {name: weight.dtype for name, weight in named if weight.dtype in _ROUNDING}:
        raise SetupError(
            f"{_loses(rule, next(iter(rounded.values())))}, and that is the type of "
            f"{listing(rounded)}. Keep the weights in float32, with model.float(). Under autocast "
            "or a trainer's mixed precision, the rule then turns the rounding off for its passes."
        )


def require_float32_layers(rule: Rule, flow: Dataflow) -> None:
    """`flow` is from a dry run without autocast, so any rounding in it is the model's own."""
    for node in flow.nodes:
        if node.layer and node.dtype in _ROUNDING:
            raise SetupError(
                f"{_loses(rule, node.dtype)}, and the model computes '{node.name}' in that type. "
                "Take the autocast or the conversion out of its forward."
            )


def _loses(rule: Rule, dtype: object) -> str:
    kind = str(dtype).removeprefix("torch.")
    return f"{rule.name} needs float32: it takes small differences, which {kind} would round away"


class Float32Guard:
    def __init__(self, context: Context, rule: Rule) -> None:
        self._context = context
        self._rule = rule
        self._weights = list(context.model.named_parameters())
        self._is_on = False

    def install(self) -> list[Any]:
        return [calls.ForwardWrap(self._context.model, self._at_call)]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one training step. The model may have been converted since the last."""
        require_float32_weights(self._rule, self._weights)
        reference = self._context.reference
        with ExitStack() as stack:
            stack.enter_context(calls.full_precision(reference))
            if reference.is_cpu and not self._context.promises.keeps_float32:
                stack.enter_context(without_onednn_rounding())
            stack.callback(setattr, self, "_is_on", self._is_on)
            self._is_on = True
            yield

    def _at_call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Accelerate turns autocast on again round `forward`, and a plain loop has no `applied`."""
        reference = self._context.reference
        if not self._is_on:
            if self._rule.owns_pass or not self._context.state.in_forward:
                return forward(*args, **kwargs)
            require_float32_weights(self._rule, self._weights)
        if reference.is_meta or not torch.is_autocast_enabled(reference.device.type):
            return forward(*args, **kwargs)
        with calls.without_autocast(reference):
            return forward(*args, **kwargs)


@contextmanager
def without_onednn_rounding() -> Iterator[None]:
    """After `set_float32_matmul_precision("medium")`, some CPUs multiply in bf16."""
    onednn: Any = torch.backends.mkldnn
    with ExitStack() as stack:
        for kind in (onednn.matmul, onednn.conv, onednn.rnn):
            if kind.fp32_precision in ("bf16", "tf32"):
                stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
                kind.fp32_precision = "ieee"
        yield
