"""The hooks at the start and the end of a call of the whole model."""

from functools import partial
from typing import Any

import torch
from torch import nn

from fa_runner import torch_compat
from fa_runner.hooks.circuit import Circuit
from fa_runner.hooks.guards import Guards
from fa_runner.hooks.learned import Learned
from fa_runner.hooks.padding import attention_mask
from fa_runner.hooks.path import Board
from fa_runner.hooks.refusals import refusing, refusing_inputs
from fa_runner.hooks.unseen_passes import UnseenPassGuard
from fa_runner.torch_compat import in_export


class Boundary:
    def __init__(self, board: Board, circuit: Circuit) -> None:
        self._board, self._state, self._circuit = board, board.state, circuit
        assignment = board.plan.assignment
        self._name = assignment.default.name
        self._is_backprop = assignment.is_backprop
        self._guards, self.unseen_passes = Guards(board), UnseenPassGuard(board)
        self._first_node = 0
        self._learned = Learned(board, circuit) if circuit.parameters() else None

    def install(self) -> list[Any]:
        model = self._board.model
        torch_compat.make_compiler_notice_hooks()
        return [
            model.register_forward_pre_hook(self._begin_pass, prepend=True, with_kwargs=True),
            model.register_forward_hook(self._end_pass, always_call=True),
            *self.unseen_passes.install(),
            *(self._learned.install() if self._learned else []),
        ]

    def _begin_pass(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        state = self._state
        if in_export():
            self._refuse_export_for_training(module)
        elif torch.compiler.is_compiling():
            state.compiled = True
        else:
            self._first_node = torch_compat.next_serial_number()
        if not state.active:
            return
        if module is not self._board.model:
            raise RuntimeError("nn.DataParallel is not supported. Use DistributedDataParallel.")
        if not torch.compiler.is_compiling():
            self._guards.begin_pass()
            self.unseen_passes.follow_copy()
            state.called.clear()
            state.checks.raise_failures()
            self._board.losses.share(None)
        state.open, state.training, state.dropped = True, module.training, ()
        state.taken = state.offered
        if module.training:  # an evaluation leaves the targets for the pass that they are for
            state.offered = state.standing
        if state.taken.mask is None and (mask := attention_mask(kwargs, state.checks)) is not None:
            state.taken = state.taken._replace(mask=mask)
        self._circuit.begin_pass()
        if self._learned and not state.probing:
            self._learned.begin_pass()

    def _end_pass(self, module: nn.Module, args: Any, output: Any) -> Any:
        state = self._state
        was_open, state.open = state.open, False
        dropped, state.dropped = state.dropped, ()
        if not torch.is_grad_enabled() or in_export():
            return output
        state.gatekeeper.forget()
        if torch.compiler.is_compiling():
            state.compiled = True
        else:
            state.makers.add(self._first_node)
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
    return any(isinstance(getattr(hook, "__self__", None), Boundary) for hook in hooks)
