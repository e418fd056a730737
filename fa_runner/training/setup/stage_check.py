"""Checking that the stages of a pipeline, one after the other, train as the whole model does.

A model or a rule may carry something from one part to another in a way that no plan shows: in an
attribute, a second output, or its state from the last step. Two steps on a few samples reveal that.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fa_runner.errors import SetupError, first_line
from fa_runner.hooks.stage import Stage
from fa_runner.layers import calls
from fa_runner.streams import global_streams_restored

if TYPE_CHECKING:
    from fa_runner.training.setup.assembly import Assembly

Key = tuple[str, str]  # what a tensor is, and its name
Outcome = dict[Key, Tensor]
_SAMPLES = 3  # in each step
_MOST_COMPARED = 2**12  # numbers of one tensor
_GRADIENT = "the gradient of"
_OF_RULE = "the gradient of the rule's parameter"
_OUTPUT = ("the model's", "output")


def check_stages(parts: "Assembly", stages: Sequence[Stage]) -> None:
    """A rule that reads every layer gets the lower layers' activities too, if it needs them."""
    with _unchanged(parts):
        expected = _outcome(parts, None, [])[0]
    choices = [False, True] if parts.rule.plan.assignment.default.per_layer else [False]
    for passes_activities in choices:
        for stage in stages:
            stage.passes_activities = passes_activities
        try:
            fault = _first_difference(parts, stages, expected)
        except Exception as error:
            fault = f"a stage raises {type(error).__name__}: {first_line(error).rstrip('.')}"
        if not fault:
            return
    raise SetupError(
        f"In a pipeline, {fault}. So the model or {parts.rule.name} needs more of another part "
        "than its output and the batch. Try other mode.taps or mode.parts, or parallel=data."
    )


def _first_difference(parts: "Assembly", stages: Sequence[Stage], expected: Outcome) -> str | None:
    tolerance = 5e-2 if parts.bf16 else 1e-3
    wrong = []
    untrained = {key for key in expected if key[0] == _OF_RULE}  # any stage may train these
    sent: list[Tensor] = []
    for stage in stages:
        with _unchanged(parts), stage.tried():
            found, sent = _outcome(parts, stage, sent)
        for key in dict.fromkeys([*expected, *found]):
            if _are_close(found.get(key), expected.get(key), tolerance):
                untrained.discard(key)
            elif _has_to_match(key, found.get(key), stage, parts.rule.traits.is_backprop):
                wrong.append(key)
    faults = (f"{kind} {name} is not that of one process" for kind, name in (*wrong, *untrained))
    return next(faults, None)


def _has_to_match(key: Key, found: Tensor | None, stage: Stage, is_backprop: bool) -> bool:
    kind, name = key
    if kind == _OF_RULE:
        return found is not None and not found.isnan().any()
    if key == _OUTPUT:
        return stage.is_last
    awaits_gradient = kind == _GRADIENT and is_backprop and not stage.is_last
    return stage.owns(name) and not awaits_gradient


def _outcome(
    parts: "Assembly", stage: Stage | None, received: list[Tensor]
) -> tuple[Outcome, list[Tensor]]:
    """Of two steps and a prediction, with the tensors for the next stage."""
    rule = parts.rule
    waiting = iter(received)
    exchange: AbstractContextManager[list[Tensor]] = nullcontext([])
    if stage:
        exchange = stage.exchanging(lambda _: next(waiting).detach().clone())
    assert parts.streams is not None
    with exchange as sent, parts.autocast(), _sampling_gradients(parts) as gradients:
        for x, y, indices in _batches(parts):
            mask = parts.task.mask(x, y)
            if stage and x.is_floating_point() and not (stage.is_first or stage.needs_inputs):
                x = torch.full_like(x, torch.nan)
            with parts.streams.of_step(x.device):
                rule.backward(parts.task.loss, x.clone(), y, indices, mask=mask)
        with torch.no_grad(), _evaluating(parts):
            output = rule.predict(x)
    found = {("the value of", name): it for name, it in parts.model.state_dict().items()}
    found[_OUTPUT] = output
    samples = {key: _sample(it) for key, it in found.items() if isinstance(it, Tensor)}
    return gradients | samples, [tensor.detach() for tensor in sent]


@contextmanager
def _sampling_gradients(parts: "Assembly") -> Iterator[Outcome]:
    """Sums a sample of each and frees it, since all of them together may not fit on one rank."""
    keys: dict[Tensor, Key] = {it: (_GRADIENT, k) for k, it in parts.model.named_parameters()}
    keys |= {it: (_OF_RULE, str(place)) for place, it in enumerate(parts.rule.parameters())}
    sums: Outcome = {}

    def take(weight: Tensor) -> None:
        if weight.grad is not None:
            sums[keys[weight]] = _sample(weight.grad) + sums.get(keys[weight], 0)
            weight.grad = None

    with ExitStack() as undo:
        for weight in keys:
            undo.callback(take, weight)
            # The wiring of a rule that owns its pass is read from the gradients that it leaves.
            if weight.requires_grad and not parts.rule.traits.owns_pass:
                undo.enter_context(weight.register_post_accumulate_grad_hook(take))
        yield sums


def _batches(parts: "Assembly") -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    train = parts.splits.train
    positions = (torch.arange(2 * _SAMPLES) % len(train)).chunk(2)
    for indices, (x, y) in zip(positions, train.batches(positions), strict=True):
        yield x, y, indices


@contextmanager
def _evaluating(parts: "Assembly") -> Iterator[None]:
    modes = {module: module.training for module in parts.model.modules()}
    parts.model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _unchanged(parts: "Assembly") -> Iterator[None]:
    rule = parts.rule
    with ExitStack() as undo:
        undo.enter_context(global_streams_restored(parts.device))
        undo.enter_context(calls.untouched(parts.model))
        undo.enter_context(rule.state.preserved())
        for weight in parts.model.parameters() if rule.traits.owns_pass else ():
            undo.callback(weight.data.copy_, weight.detach().clone())  # it may update them itself
        yield


def _sample(tensor: Tensor) -> Tensor:
    places = torch.arange(0, tensor.numel(), 1 + tensor.numel() // _MOST_COMPARED)
    return tensor.detach().to_dense().take(places).double()


def _are_close(found: Tensor | None, expected: Tensor | None, tolerance: float) -> bool:
    """A gradient that is zero but for rounding, as of a bias before a norm, has no direction."""
    if found is None or expected is None:
        return found is expected
    if found.shape != expected.shape or not torch.equal(found.isnan(), expected.isnan()):
        return False
    found = found.nan_to_num()
    expected = expected.nan_to_num()
    return bool((found - expected).norm() <= tolerance * (expected.norm() + 1e-3))
