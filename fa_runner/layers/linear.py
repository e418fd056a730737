"""Dense layers, on inputs of any rank."""

import torch
from torch import Tensor

from fa_runner.layers.base import MatrixLayer


class Linear(MatrixLayer):
    kind = "linear"

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return inputs @ self.as_matrix(matrix)[0].T

    def input_gradient(self, delta: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
        return delta @ self.as_matrix(matrix)[0]

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        return self.as_weight(self.output_rows(delta).mT @ self.input_rows(inputs))

    def noise_shape(self, rows: int) -> tuple[int, ...]:
        return rows, self.as_matrix(self.weight).shape[-1]

    def input_rows(self, inputs: Tensor) -> Tensor:
        return inputs.reshape(1, -1, inputs.shape[-1])


class TransposedLinear(Linear):
    """Stores its weight as (inputs, outputs), as the `Conv1D` of Hugging Face's GPT-2 does."""

    kind = "linear, transposed"

    def as_matrix(self, weight: Tensor) -> Tensor:
        return weight.T[None]

    def as_weight(self, matrix: Tensor) -> Tensor:
        return matrix[0].T


class VectorLinear(Linear):
    """Has one output, and stores its weight as a vector."""

    kind = "linear, vector"

    def as_matrix(self, weight: Tensor) -> Tensor:
        return weight[None, None]
