"""The best epoch's weights. Small ones are copied, and large ones are left to be saved at once."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fa_runner.torch_compat import map_tensors
from fa_runner.training.setup.assembly import Assembly

Record = dict[str, Any]
SCORED = ("best_model", "best_rule")
_MOST_COPIED_BYTES = 2**25  # of the best epoch's weights. More are kept on the disk.


class BestWeights:
    def __init__(self, parts: Assembly, runs: int = 1) -> None:
        """`runs` is how many share the memory."""
        self._parts = parts
        self._runs = runs
        self._has_validation = bool(parts.splits.val)  # without it, the last epoch is the best
        self._is_large = _changing_bytes(parts) > _MOST_COPIED_BYTES
        self._kept: Record = {}  # what `_scored` gave in the best epoch

    def belong_on_disk(self, finished: bool) -> bool:
        """Whether they are chosen, and too large to copy."""
        return self._is_large and (self._has_validation or finished)

    def keep(self) -> None:
        """After an epoch that is the best so far."""
        if self._keeps_copy:
            self._kept = self._copy_of(self._scored())

    def load(self, state: Mapping[str, Any]) -> None:
        is_kept = self._keeps_copy and state["progress"]["best"]
        self._kept = self._copy_of({key: state[key] for key in SCORED}) if is_kept else {}

    def state(self, finished: bool) -> Record:
        """Their entries in a checkpoint. The present weights stand in if none are kept."""
        return self._kept or self._scored()

    def present_to_save(self) -> Record:
        """A stack's weights are copied, because saving a view would save all the runs."""
        return self._copy_of(self._scored()) if self._runs > 1 else self._scored()

    @property
    def _keeps_copy(self) -> bool:
        return self._has_validation and not self._is_large

    def _scored(self) -> Record:
        """All that a prediction depends on."""
        rule = self._parts.rule
        own = rule.state_dict() if rule.traits.has_own_prediction else None
        return {"best_model": dict(self._parts.model.state_dict()), "best_rule": own}

    def _copy_of(self, scored: Record) -> Record:
        """Tied weights stay one tensor, and those that never change are not copied."""
        copies = {_memory_of(it): it for it in map(scored["best_model"].get, self._parts.frozen)}

        def copy(tensor: Tensor) -> Tensor:
            if _memory_of(tensor) not in copies:
                copies[_memory_of(tensor)] = tensor.clone()
            return copies[_memory_of(tensor)]

        return map_tensors(copy, scored)


def _changing_bytes(parts: Assembly) -> int:
    state = parts.model.state_dict()
    for name in parts.frozen:
        state.pop(name, None)
    distinct = {_memory_of(it): it for it in state.values() if isinstance(it, Tensor)}
    return sum(tensor.numel() * tensor.element_size() for tensor in distinct.values())


def _memory_of(tensor: Tensor) -> object:
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
