"""The hooks at the start and the end of a call of the whole model."""

from functools import partial
from typing import Any

import torch
from torch import nn

from fa_runner import torch_compat
from fa_runner.hooks.context import Context
from fa_runner.hooks.families.registry import Families
from fa_runner.hooks.guards import ModelChangeGuard, UnseenPassGuard, refusing, refusing_inputs
from fa_runner.hooks.optimizer_sync import OptimizerSync
from fa_runner.hooks.padding import attention_mask
from fa_runner.hooks.state import Phase
from fa_runner.torch_compat import in_export


class PassHooks:
    """They move the phase on, hand the pass its targets, and run the guards."""

    def __init__(self, context: Context, families: Families) -> None:
        self._context = context
        self._state = context.state
        self._families = families
        assignment = context.plan.assignment
        self._name = assignment.default.name
        self._is_backprop = assignment.is_backprop
        self._guards = ModelChangeGuard(context)
        self.unseen_passes = UnseenPassGuard(context)
        self._first_node = 0
        self._sync = OptimizerSync(context, families) if families.parameters() else None

    def install(self) -> list[Any]:
        model = self._context.model
        return [
            model.register_forward_pre_hook(self._begin_pass, prepend=True, with_kwargs=True),
            model.register_forward_hook(self._end_pass, always_call=True),
            *self.unseen_passes.install(),
            *(self._sync.install() if self._sync else []),
        ]

    def begin_without_call(self) -> None:
        self._begin_pass(self._context.model, (), {})
        self._state.phase = Phase.IDLE

    def _begin_pass(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        state = self._state
        if in_export():
            self._refuse_export_for_training(module)
        elif torch.compiler.is_compiling():
            self._context.compiled = True
        else:
            self._first_node = torch_compat.next_serial_number()
        if not state.active:
            return
        if module is not self._context.model:
            raise RuntimeError("nn.DataParallel is not supported. Use DistributedDataParallel.")
        if not torch.compiler.is_compiling():
            self._guards.begin_pass()
            self.unseen_passes.follow_copy()
            self._context.steps.follow_copy()
            state.latest.called.clear()
            self._context.checks.raise_failures()
            self._context.losses.share(None)
        latest = state.latest
        given = state.next_targets
        state.phase = Phase.FORWARD
        if module.training:  # an evaluation leaves the targets for the pass that they are for
            state.next_targets = state.default_targets
        if (
            given.mask is None
            and (mask := attention_mask(kwargs, self._context.checks)) is not None
        ):
            given = given._replace(mask=mask)
        latest.given = given
        latest.is_training = module.training
        latest.dropped = ()
        self._context.steps.open()
        self._families.begin_pass()
        if self._sync and not state.probing:
            self._sync.begin_pass()

    def _end_pass(self, module: nn.Module, args: Any, output: Any) -> Any:
        state = self._state
        if was_open := state.in_forward:
            state.phase = Phase.IDLE
        dropped = state.latest.dropped
        state.latest.dropped = ()
        if not torch.is_grad_enabled() or in_export():
            return output
        self._context.blocker.forget()
        if torch.compiler.is_compiling():
            self._context.compiled = True
        else:
            self._context.makers.add(self._first_node)
            if was_open:
                self._guards.end_pass(output)
        if dropped:
            message = (
                f"{self._name} sends no signal to the model's input, which requires a gradient. "
                "Attach the rule to a model that includes what comes before, take the true "
                "gradient under rule.paused(), or detach the input."
            )
            refuse = partial(refusing_inputs, inputs=dropped, message=message)
            return torch_compat.map_tensors(refuse, output)
        if not (was_open or state.paused or self._is_backprop) and torch_compat.in_transform():
            message = (
                f"{self._name} cannot act under vmap or another transform of torch.func, so this "
                "gradient would be backprop's. Use a loop and rule.backward, or rule.paused()."
            )
            return torch_compat.map_tensors(partial(refusing, message=message), output)
        return output

    def _refuse_export_for_training(self, model: nn.Module) -> None:
        if model.training and not (self._is_backprop or self._state.paused):
            raise RuntimeError(
                f"A traced or exported model has no hooks, and would train by backprop and not by "
                f"{self._name}. For inference, call model.eval() first; or use rule.paused()."
            )


def has_rule(module: nn.Module) -> bool:
    hooks = torch_compat.pre_hooks(module)
    return any(isinstance(getattr(hook, "__self__", None), PassHooks) for hook in hooks)
