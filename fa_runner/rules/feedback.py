"""One feedback matrix: how it is drawn, and how a signal crosses it under hardware limits."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, require_choice
from fa_runner.layers.base import Layer
from fa_runner.layers.calls import as_type
from fa_runner.ranks import replica
from fa_runner.streams import global_generator, global_streams_restored, stream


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


DISTRIBUTIONS = ("he_uniform", "he_normal", "xavier", "uniform")


@dataclass(frozen=True)
class Distribution:
    kind: str | Callable[[Tensor], Any]
    fan: str
    gain: float

    def __post_init__(self) -> None:
        if not callable(self.kind):
            require_choice("distribution", self.kind, DISTRIBUTIONS)
        require_choice("fan", self.fan, ("in", "out"))
        if not math.isfinite(self.gain):
            raise SetupError(f"gain must be a finite number, not {self.gain}.")

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        matrix = torch.empty(shape, dtype=torch.float32, device=generator.device)
        fan_in = math.prod(shape[1:])
        fan_out = shape[0] * math.prod(shape[2:])
        fan = fan_in if self.fan == "in" else fan_out
        if callable(self.kind):
            with global_streams_restored(matrix.device):
                global_generator(matrix.device).manual_seed(generator.initial_seed())
                returned = self.kind(matrix)
            if returned is not None:
                matrix.copy_(returned)
        elif self.kind == "he_normal":
            matrix.normal_(0, math.sqrt(2 / fan), generator=generator)
        else:
            squares = {"he_uniform": 6 / fan, "xavier": 6 / (fan_in + fan_out), "uniform": 1}
            bound = math.sqrt(squares[self.kind])
            matrix.uniform_(-bound, bound, generator=generator)
        return matrix * self.gain


class Request(NamedTuple):
    """A generator that a channel was asked for."""

    name: tuple[object, ...]
    device: torch.device | None
    seed: int


class Channel:
    """The feedback path to one place in the model, with its hardware limits and random draws."""

    def __init__(self, name: str, limits: Limits, seed: int) -> None:
        self.name = name
        self.limits = limits
        self.seed = seed
        self.draws = 0
        self.requests: list[Request] | None = None  # kept while a step is recorded

    def carry(self, vector: Tensor, project: Callable[[Tensor], Tensor]) -> Tensor:
        """`project(vector)`, with the vector's bits limited and with noise."""
        vector = quantise(vector, self.limits.error_bits)
        signal = project(vector)
        if not self.limits.noisy:
            return signal
        return self.limits.add_noise(signal, vector, self.generator(replica(), like=signal))

    def generator(self, *name: object, like: Tensor | None = None) -> torch.Generator:
        """A new generator, the same on every rank, that no other draw shares."""
        return self.next_generator(name, None if like is None else like.device)

    def next_generator(self, name: tuple[object, ...], device: Any) -> torch.Generator:
        self.draws += 1
        generator = stream(self.seed, "draw", self.name, self.draws, *name, device=device)
        if self.requests is not None:
            self.requests.append(Request(name, device, generator.initial_seed()))
        return generator

    def state_dict(self) -> dict[str, Tensor]:
        return {"seed": torch.tensor(self.seed), "draws": torch.tensor(self.draws)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.seed = int(state["seed"])
        self.draws = int(state["draws"])


class Feedback(Channel):
    """`matrix` is B. A rule may keep tensors in `state`, which are saved and moved with it."""

    def __init__(self, name: str, like: Tensor, rule: Any, seed: int, layer: Layer | None) -> None:
        """B is shaped as `like`, and drawn and limited as the `rule` says."""
        super().__init__(name, limits := rule.limits, seed)
        self.layer = layer  # None at a tap
        self.state: dict[str, Tensor] = {}
        # Drawn on the CPU, so that a seed gives the same B on every device.
        shape = tuple(like.shape) if layer else (len(like), like[0].numel())
        drawn = rule.distribution.draw(shape, stream(seed, "feedback", name))
        self.matrix = torch.empty_like(like).copy_(drawn.view(like.shape))
        if limits.sparsity:
            order = torch.randperm(like.numel(), generator=stream(seed, "sparsity", name))
            kept = order >= min(round(limits.sparsity * like.numel()), like.numel() - 1)
            self.state["mask"] = torch.empty_like(like).copy_(kept.view(like.shape))
        self.matrix = self.effective()
        if rule.learns_feedback:
            self.matrix = nn.Parameter(self.matrix)

    def effective(self) -> Tensor:
        """B as the hardware holds it. `matrix` keeps full precision, so that it can be learned."""
        matrix = self.matrix.detach() if self.matrix.requires_grad else self.matrix
        if "mask" in self.state:
            matrix = matrix * self.state["mask"]
        return quantise(matrix, self.limits.feedback_bits)

    def send(self, vector: Tensor, project: Callable[..., Tensor], *further: Any) -> Tensor:
        """`project(vector, B, *further)`, within the hardware limits."""
        matrix = as_type(self.effective(), vector.dtype)
        return self.carry(vector, lambda limited: project(limited, matrix, *further))

    def project(self, rows: Tensor) -> Tensor:
        """rows · B, within the hardware limits."""
        return self.send(rows, lambda v, b: (v @ b.flatten(1)).unflatten(-1, b.shape[1:]))

    def generator(self, *name: object, like: Tensor | None = None) -> torch.Generator:
        """On B's device."""
        return super().generator(*name, like=self.matrix)

    def normal(self, shape: torch.Size, *name: object) -> Tensor:
        return self.matrix.new_empty(shape).normal_(generator=self.generator(*name))

    def follow(self, parameter: Tensor) -> None:
        """Go where the model has been moved to."""
        if (self.matrix.device, self.matrix.dtype) != (parameter.device, parameter.dtype):
            for tensor in (self.matrix, self.matrix.grad, *self.state.values()):
                if tensor is not None:
                    dtype = parameter.dtype if tensor.is_floating_point() else tensor.dtype
                    tensor.data = tensor.data.to(parameter.device, dtype)

    def state_dict(self) -> dict[str, Tensor]:
        return {"matrix": self.matrix.detach(), **super().state_dict(), **self.state}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(state)
        copy_saved(state, {"matrix": self.matrix, **self.state}, f"feedback of '{self.name}'")


def copy_saved(saved: dict[str, Tensor], own: dict[str, Tensor], what: str) -> None:
    """Through `data`, since a graph that waits for its backward pass may hold the tensors."""
    for key, tensor in own.items():
        if saved[key].shape != tensor.shape:
            raise SetupError(
                f"The saved {what} has shape {tuple(saved[key].shape)}, "
                f"not {tuple(tensor.shape)}. It belongs to another model."
            )
        tensor.data.copy_(saved[key])
