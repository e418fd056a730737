"""What real hardware does to a feedback path: noise, few bits and missing connections."""

from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from fa_runner.errors import SetupError


@dataclass(frozen=True)
class Limits:
    noise_mean: float
    noise_std: float
    feedback_bits: int | None
    error_bits: int | None
    sparsity: float

    def __post_init__(self) -> None:
        if not self.noise_std >= 0:
            raise SetupError(f"noise_std must be 0 or more, not {self.noise_std}.")
        if not 0 <= self.sparsity < 1:
            raise SetupError(f"sparsity must be at least 0 and below 1, not {self.sparsity}.")
        for option in ("feedback_bits", "error_bits"):
            bits = getattr(self, option)
            if bits is not None and bits not in range(1, 33):
                raise SetupError(f"{option} must be a whole number from 1 to 32, not {bits}.")

    @property
    def noisy(self) -> bool:
        return bool(self.noise_mean or self.noise_std)

    def under(self, other: "Limits") -> "Limits":
        """With each limit that `other` sets in place of its own."""
        return replace(self, **{name: value for name, value in asdict(other).items() if value})

    def add_noise(self, signal: Tensor, vector: Tensor, generator: torch.Generator) -> Tensor:
        """signal + max|vector| · n, where `vector` is what was projected."""
        noise = signal.new_empty(signal.shape)
        noise.normal_(self.noise_mean, self.noise_std, generator=generator)
        return signal + vector.abs().max() * noise


def quantise(tensor: Tensor, bits: int | None) -> Tensor:
    """Round to 2^bits − 1 even levels from −max|x| to max|x|; one bit keeps sign and mean size."""
    if bits is None:
        return tensor
    if bits == 1:
        signs = tensor.sign()
        return signs * (tensor.abs().sum() / signs.count_nonzero().clamp(min=1))
    largest = tensor.abs().max()
    largest = torch.where(largest > 0, largest, 1.0)
    levels = 2 ** (bits - 1) - 1
    return (tensor / largest * levels).round() * (largest / levels)
