"""Computing once the features that can never change."""

import torch
from torch import nn

from fa_runner.data.source import InMemory
from fa_runner.data.splits import Split, Splits
from fa_runner.models.sequential import Chain
from fa_runner.training.setup.assembly import Assembly

LIMIT_BYTES = 2**32
_VARYING = (nn.Dropout, nn.BatchNorm1d, nn.BatchNorm2d)


@torch.no_grad()
def reuse_frozen_features(assembly: Assembly, runs: int) -> tuple[int, Splits]:
    """How many of the model's first children to skip, and the splits that then feed it."""
    model, splits = assembly.model, assembly.splits
    needed = assembly.rule.needed_modules()
    if not isinstance(model, Chain) or assembly.augmentation or needed is None:
        return 0, splits
    start = next(
        index
        for index, child in enumerate(model)
        if isinstance(child, _VARYING) or any(p.requires_grad for p in child.parameters())
    )
    start = min(
        [start, *(i for i, (name, _) in enumerate(model.named_children()) if name in needed)]
    )
    frozen = nn.Sequential(*list(model)[:start])
    if not list(frozen.parameters()):
        return 0, splits
    one = frozen(splits.train.head(1)[0])
    parts = (splits.train, splits.val, splits.test)
    held = all(isinstance(part.samples, InMemory) for part in parts if part)
    room = min(LIMIT_BYTES, assembly.spare_bytes / 2) / runs
    if not held or one.nbytes * sum(len(part) for part in parts if part) > room:
        return 0, splits

    def features(split: Split) -> Split:
        computed, targets = one.new_empty(len(split), *one.shape[1:]), []
        positions = torch.arange(len(split)).split(500)
        for place, (inputs, batch_targets) in zip(
            computed.split(500), split.batches(positions), strict=True
        ):
            place.copy_(frozen(inputs))
            targets.append(batch_targets)
        return Split(InMemory(computed, torch.cat(targets)), torch.arange(len(split)), None)

    val = features(splits.val) if splits.val else None
    return start, Splits(features(splits.train), val, features(splits.test))
