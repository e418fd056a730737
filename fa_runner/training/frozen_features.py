"""Computing only once what the model's leading frozen layers give.

The model is cut behind them (`graph/blocks.py`). The splits then hold the features in place of the
inputs, and a call of the model on `Features` runs only the rest, under the rule's hooks as ever.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.config.instantiate import impure_code
from fa_runner.data.batches import Split, Splits
from fa_runner.data.source import InMemory
from fa_runner.graph.blocks import Cutter, Piece, Uncuttable
from fa_runner.graph.dataflow import Port
from fa_runner.layers.calls import ForwardWrap, has_users_hook, is_watched
from fa_runner.schema import Settings
from fa_runner.torch_compat import buffers
from fa_runner.training.setup.assembly import Assembly

LIMIT_BYTES = 2**33
_CHUNK = 500  # samples
_CHUNK_BYTES = 2**26  # their largest activation


class Features(NamedTuple):
    values: Tensor
    rest: Piece


class FrozenFeatures:
    def __init__(self, parts: Assembly, settings: Settings, runs: int) -> None:
        """`splits` are those to train on. `runs` is how many share the memory."""
        self._parts = parts
        self._model = parts.model
        self.splits = parts.splits
        self._pieces: dict[tuple[int, bool], list[Piece]] = {}  # by batch size and training mode
        self._port: Port | None = None
        self.remark: str | None = None
        splits = {name: split for name, split in vars(parts.splits).items() if split}
        if (
            parts.augmentation
            or parts.task.padded
            or parts.stage
            or (parts.rule.traits.owns_pass and not parts.rule.loop.is_shallow)
            or parts.rule.traits.limits_weights
            or parts.rule.traits.copies_blocks
            or parts.rule.plan.flow.interception.enclosures
            or all(parameter.requires_grad for parameter in self._model.parameters())
            or not all(isinstance(split.samples, InMemory) for split in splits.values())
        ):
            return
        self._example = parts.splits.train.head(3)[0]
        self._whole = dict(self._whole_modules(self._model, ""))
        self._port = next(filter(self._gives_fixed_features, self._candidates()), None)
        if self._port is None:
            return
        one = next(iter(self._record(self._example, [self._port])[1].inputs.values()))[:1].detach()
        room = min(LIMIT_BYTES, parts.spare_bytes / 2) / runs
        has_own_code = any(
            not type(m).__module__.startswith("torch") for m in self._model.modules()
        )
        if has_own_code and (cause := impure_code(settings, ["model"])):
            self.remark = f"The frozen layers are computed in every step, because {cause}."
        if self.remark or one.nbytes * sum(map(len, splits.values())) > room:
            self._port = None
            return
        self._model.eval()  # since a last chunk may have one sample
        features = {name: self._features(split, one) for name, split in splits.items()}
        self._model.train()
        self._pieces.clear()
        self.splits = Splits(features["train"], features.get("val"), features["test"])
        ForwardWrap(self._model, _run_rest, innermost=True)

    def arguments(self, inputs: Tensor) -> Tensor | Features:
        """What the model is called with, for a batch of `splits`."""
        return Features(inputs, self._cut(inputs.shape[0])[1]) if self._port else inputs

    def _whole_modules(self, module: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str]]:
        """Only those are opened that hold the end of the frozen part, and have no hook to miss."""
        for name, child in module.named_children():
            is_mixed = len({p.requires_grad for p in child.parameters()}) > 1
            is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
            if is_list or (is_mixed and list(child.children()) and not is_watched(child)):
                yield from self._whole_modules(child, f"{prefix}{name}.")
            else:
                yield child, prefix + name

    def _candidates(self) -> list[Port]:
        """The outputs of the modules before the first that is trained or tapped, last first."""
        ports = [tap.port for tap in self._parts.rule.plan.taps]
        found = []
        tapped = [f"{port.call.after if port.call else port.module}." for port in ports]
        called = self._record(self._example, [])[0].modules()
        for module in () if has_users_hook(self._model) else called:
            name = self._whole[module]
            is_trained = any(p.requires_grad for p in module.parameters())
            if is_trained or any(tap.startswith(f"{name}.") for tap in tapped):
                break
            if called.count(module) == 1:
                found.append(Port(name, False, (), False))
        return found[::-1]

    def _gives_fixed_features(self, port: Port) -> bool:
        """They must not depend on chance, on the other samples, or on the training mode."""
        x = self._example
        others = torch.cat([x[:1], 7 * x[1:2] + 3, -7 * x[2:] - 3]) if x.is_floating_point() else x
        before = [(table, dict(table)) for table in map(buffers, self._model.modules())]
        try:
            with self._parts.rule.passes.observing():  # which puts the buffers back at its end
                first, *later = self._cutter().cut(others, [port])
                if not later:  # the module gives a structure, in which no hook can stand
                    return False
                (rest,) = later
                pairs: Any = ((id(now), now[k], t) for now, old in before for k, t in old.items())
                moved = {key for key, a, b in pairs if b is not None and not a.equal(b)}
            self._model.eval()
            other = self._record(x[:1], [port])[1]
        except Uncuttable:
            return False
        finally:
            self._model.train()
        (trained,) = rest.inputs.values()
        (evaluated,) = other.inputs.values()
        frozen = {not parameter.requires_grad for parameter in first.parameters()}
        if first.draws or frozen != {True} or rest.obstacle or rest.has_side_inputs:
            return False
        # Only a module that is still called can go on changing its buffers.
        called = {id(buffers(inner)) for module in rest.modules() for inner in module.modules()}
        if not moved <= called - first.buffer_tables.keys():
            return False
        if any(step.answer is not None for piece in (first, rest) for step in piece.steps):
            return False
        alike = trained[:1].shape == evaluated.shape and len(trained) == len(self._example)
        slack = max(1e-4, 4 * torch.finfo(trained.dtype).eps) * evaluated.norm()
        return alike and bool((trained[:1] - evaluated).norm() <= slack)

    def _record(self, inputs: Tensor, ports: list[Port]) -> list[Piece]:
        with self._parts.rule.passes.observing():
            return self._cutter().cut(inputs, ports)

    def _cutter(self) -> Cutter:
        return Cutter(self._model, self._parts.rule.plan.flow, self._whole)

    def _cut(self, size: int) -> list[Piece]:
        assert self._port is not None
        if (key := (size, self._model.training)) not in self._pieces:
            inputs = self._example[torch.arange(size) % len(self._example)]
            self._pieces[key] = self._record(inputs, [self._port])
        return self._pieces[key]

    @torch.no_grad()
    def _features(self, split: Split, one: Tensor) -> Split:
        computed = one.new_empty(len(split), *one.shape[1:])
        targets = []
        size = max(1, min(_CHUNK, _CHUNK_BYTES // self._parts.activations.largest))
        batches = split.batches(torch.arange(len(split)).split(size))
        for place, (inputs, own_targets) in zip(computed.split(size), batches, strict=True):
            place.copy_(self._cut(len(inputs))[0](inputs))
            targets.append(own_targets)
        return Split(InMemory(computed, torch.cat(targets)), torch.arange(len(split)), None)


def _run_rest(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Features):
        return args[0].rest(args[0].values)
    return forward(*args, **kwargs)
