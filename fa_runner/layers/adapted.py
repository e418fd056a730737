"""A layer with one of peft's low-rank adapters, as one layer whose weight is W + sBA.

It has the name and the place of the layer that it adapts, so it gets the same taps and the same
feedback matrix. A rule decides the δ at its output and the signal at its input, and autograd takes
that δ on to A and B, as it does for any computed weight. Were the two factors layers of their own,
a feedback that follows B, which starts at zero, would give A no signal.
"""

from typing import Any

import torch
from torch import Tensor

from fa_runner.layers import kinds
from fa_runner.layers.base import MatrixLayer
from fa_runner.layers.calls import without_autocast


class Adapted(MatrixLayer):
    native = False
    module: Any

    @property
    def stored_weight(self) -> Tensor:
        return self.module.base_layer.weight

    @property
    def weight(self) -> Tensor:
        stored = self.stored_weight
        weight = stored.detach()
        with torch.no_grad(), without_autocast(stored):
            for name in self.module.active_adapters:
                if name in self.module.lora_A:
                    down = self.module.lora_A[name].weight.flatten(1)
                    up = self.module.lora_B[name].weight.flatten(1)
                    change = self.as_weight((up @ down)[None]).to(stored.dtype)
                    weight = weight.add(change, alpha=self.module.scaling[name])
        return weight

    @property
    def bias(self) -> Tensor | None:
        return self.module.base_layer.bias

    @property
    def computed(self) -> bool:
        return True

    def weight_parameters(self) -> list[Tensor]:
        return [*(factor.weight for factor in self.factors()), self.stored_weight]

    def factors(self) -> list[Any]:
        """The modules of A and B, which are convolutions if the layer is one."""
        return [*self.module.lora_A.values(), *self.module.lora_B.values()]


class AdaptedLinear(Adapted, kinds.Linear):
    kind = "linear + LoRA"


class AdaptedTransposedLinear(Adapted, kinds.TransposedLinear):
    kind = "linear, transposed + LoRA"


class AdaptedConv(Adapted, kinds.Conv):
    def __init__(self, name: str, module: Any) -> None:
        kinds.Conv.__init__(self, name, module, like=module.base_layer)
        self.kind += " + LoRA"


ADAPTED: dict[type, type[Adapted]] = {
    kinds.Linear: AdaptedLinear,
    kinds.TransposedLinear: AdaptedTransposedLinear,
    kinds.Conv: AdaptedConv,
}


def has_plain_adapter(module: Any) -> bool:
    """Whether it is one of peft's layers, and computes W + sBA. DoRA, for one, does not."""
    kind = type(module)
    if kind.__module__ != "peft.tuners.lora.layer" or "forward" in vars(module):
        return False
    if kind.__name__ not in ("Linear", "Conv1d", "Conv2d", "Conv3d") or module.lora_variant:
        return False
    has_bias = any(up.bias is not None for up in module.lora_B.values())
    return not has_bias and getattr(module.base_layer, "groups", 1) == 1
