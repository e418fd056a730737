"""The weights, the rule's state and the optimizer's, of which each stage has its own share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fa_runner.hooks.stage import Stage
from fa_runner.ranks import from_every_rank, rank, world_size
from fa_runner.store.stages import joined_rule
from fa_runner.torch_compat import map_tensors
from fa_runner.training.setup.assembly import Assembly

Record = dict[str, Any]
_MESSAGE_BYTES = 2**24  # pickling holds several copies of a message


class DividedState:
    def __init__(self, parts: Assembly, stage: Stage) -> None:
        self._parts = parts
        self._stage = stage
        self.common = self._common_now()  # of the rule's state, as all stages last had it

    def own(self) -> Record:
        parts = self._parts
        model = {k: v for k, v in parts.model.state_dict().items() if self._stage.owns(k)}
        optimizer = self._own_share_of(parts.optimizer.state_dict())
        return {"model": model, "rule": parts.rule.state_dict(), "optimizer": optimizer}

    def load(self, whole: Mapping[str, Any]) -> None:
        """It reads only its own share, so the rest may stay in a mapped file."""
        parts = self._parts
        live = parts.model.state_dict(keep_vars=True)
        absent = {k for k, v in live.items() if isinstance(v, Tensor) and v in self._stage.absent}
        model = {key: value for key, value in whole["model"].items() if key not in absent}
        parts.model.load_state_dict(model, strict=False)
        rule = {key: it for key, it in whole["rule"].items() if not self._stage.lacks(key)}
        parts.rule.load_state_dict(map_tensors(Tensor.clone, rule))
        if "optimizer" in whole:
            own = self._own_share_of(whole["optimizer"])
            parts.optimizer.load_state_dict(map_tensors(Tensor.clone, own))
        self.common = self._common_now()

    def synchronize(self) -> None:
        """Gives every stage what the others have changed in the state that all of them have."""
        own = self._parts.rule.state_dict()
        common = joined_rule(self.common, from_every_rank(self._common_now()))
        self._parts.rule.load_state_dict({key: common.get(key, it) for key, it in own.items()})
        self.common = self._common_now()

    def whole(self, name: str) -> Record:
        """The "model" or the "rule" of all stages on the first rank, and its own on each other."""
        own = self.own()[name]
        if rank():
            for share in _in_shares(own):
                dist.send_object_list([map_tensors(_on_host, share)], 0)
            dist.send_object_list([None], 0)
            return own
        whole: Record = {}
        for sender in range(1, world_size()):
            while received := _received_from(sender):
                whole |= received
        whole |= own
        order = self._parts.model.state_dict() if name == "model" else whole
        return {key: whole[key] for key in order}

    @contextmanager
    def made_whole(self) -> Iterator[None]:
        """Inside, the first rank has the whole model and rule. Every rank has to enter it."""
        model = self.whole("model")
        rule = self.whole("rule")
        if rank():
            yield
            return
        with self._stage.suspended():
            self._parts.model.load_state_dict(model)
            self._parts.rule.load_state_dict(rule)
            del model, rule
            yield

    def _common_now(self) -> dict[str, Tensor]:
        state = self._parts.rule.state_dict()
        return {key: _on_host(it) for key, it in state.items() if self._stage.shares(key)}

    def _own_share_of(self, optimizer: Mapping[str, Any]) -> Record:
        """Every stage's optimizer lists all weights, so that all number them alike."""
        weights = [it for group in self._parts.optimizer.param_groups for it in group["params"]]
        state = optimizer["state"]
        own = {at: it for at, it in state.items() if weights[at] not in self._stage.untrained}
        return {**optimizer, "state": own}


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _in_shares(state: Record) -> Iterator[Record]:
    share: Record = {}
    size = 0
    for key, value in state.items():
        share[key] = value
        size += getattr(value, "nbytes", 0)
        if size >= _MESSAGE_BYTES:
            yield share
            share = {}
            size = 0
    if share:
        yield share


def _received_from(sender: int) -> Record | None:
    message: list[Any] = [None]
    dist.recv_object_list(message, sender)
    return message[0]
