import math
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from fa_runner.layers.calls import without_autocast
from fa_runner.options import Count, Positive
from fa_runner.rules.base import LayerwiseRule
from fa_runner.rules.feedback import Feedback


class WM(LayerwiseRule):
    """Weight mirror (Akrout et al. 2019): h receives δ′B, and B is learned from noise.

    Before each pass, unit normal noise ξ goes through the layer's linear map to give y, and
    B ← (1 − mirror_decay) B + mirror_rate · mean(yᵀξ), whose mean is W. No optimizer is involved.
    """

    def __init__(
        self,
        *,
        mirror_rate: Positive = 0.02,
        mirror_decay: Annotated[float, Field(ge=0, le=1)] = 0.02,
        mirror_samples: Count = 512,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.rate = mirror_rate
        self.decay = mirror_decay
        self.samples = mirror_samples

    def refresh(self, matrix: Tensor, weight: Tensor, feedback: Feedback) -> None:
        layer = feedback.layer
        assert layer is not None
        shape = layer.noise_shape(self.samples)
        if shape is None:
            raise RuntimeError(f"WM needs an example that reaches '{layer.name}'.")
        noise = weight.new_empty(shape).normal_(generator=feedback.generator())
        with without_autocast(weight):
            echo = layer.apply(noise, weight)
            correlation = layer.weight_gradient(echo, noise)
        rows = echo.numel() // echo.shape[layer.channel_axis]
        matrix.mul_(1 - self.decay).add_(correlation, alpha=self.rate / rows)

    def working_memory(self, samples: int, outputs: int, layers: Any) -> dict[str, int]:
        """ξ and y, for one layer at a time."""
        rows = self.samples
        sizes = (math.prod(ly.noise_shape(rows) or ()) + rows * len(ly.weight) for ly in layers)
        return {"the noise of mode.mirror_samples": 4 * max(sizes, default=0)}
