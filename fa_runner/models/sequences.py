"""What the sequence models share: how a step of the input becomes a vector."""

from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.models.stack import Shape


def steps_and_features(shape: Shape, vocabulary: int | None, who: str) -> tuple[int, int]:
    """An image is read row by row. A token counts as one feature."""
    if vocabulary and len(shape) == 1:
        return shape[0], 1
    if vocabulary or len(shape) not in (2, 3):
        raise SetupError(
            f"{who} needs text, images or sequences, not inputs of shape {shape}. Use model=mlp."
        )
    return shape[-2], shape[-1] * (shape[0] if len(shape) == 3 else 1)


def as_steps(inputs: Tensor) -> Tensor:
    return inputs.movedim(1, -1).flatten(2) if inputs.ndim == 4 else inputs
