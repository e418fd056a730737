"""A transformer in which no position sees a later one."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError, require_choice
from fa_runner.models.sequences import as_steps, steps_and_features
from fa_runner.models.stack import Shape


class Embedding(nn.Module):
    def __init__(self, content: nn.Module, steps: int, width: int) -> None:
        super().__init__()
        self.content = content
        self.positions = nn.Embedding(steps, width)

    def forward(self, inputs: Tensor) -> Tensor:
        steps, most = inputs.shape[1], self.positions.num_embeddings
        if steps > most:
            raise ValueError(f"The model reads at most {most} positions, not {steps}.")
        return self.content(inputs) + self.positions(torch.arange(steps, device=inputs.device))


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, inputs: Tensor) -> Tensor:
        parts = self.qkv(inputs).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = parts.unbind()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.down(self.up(inputs).relu())


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, width: int, dropout: float, norm_first: bool) -> None:
        super().__init__()
        self.branch, self.drop, self.norm = branch, nn.Dropout(dropout), nn.LayerNorm(width)
        self.norm_first = norm_first

    def forward(self, inputs: Tensor) -> Tensor:
        if self.norm_first:
            return inputs + self.drop(self.branch(self.norm(inputs)))
        return self.norm(inputs + self.drop(self.branch(inputs)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, norm_first: bool) -> None:
        super().__init__()
        self.attention = Residual(CausalAttention(width, heads), width, dropout, norm_first)
        self.mlp = Residual(FeedForward(width), width, dropout, norm_first)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.mlp(self.attention(inputs))


class CausalTransformer(nn.Module):
    def __init__(
        self, embed: Embedding, blocks: list[Block], norm: nn.Module, fc: nn.Linear, each: bool
    ) -> None:
        super().__init__()
        self.embed, self.blocks, self.norm, self.fc = embed, nn.Sequential(*blocks), norm, fc
        self.per_position = each

    def forward(self, inputs: Tensor) -> Tensor:
        states = self.norm(self.blocks(self.embed(as_steps(inputs))))
        return self.fc(states if self.per_position else states[:, -1])


def transformer(
    input_shape: Shape,
    outputs: int,
    *,
    vocabulary: int | None = None,
    per_position: bool = False,
    width: int = 64,
    depth: int = 2,
    heads: int = 4,
    norm: str = "post",
    dropout: float = 0.0,
) -> nn.Module:
    """`norm` comes before each branch ("pre"), or after its sum with the skip ("post")."""
    require_choice("model.norm", norm, ("pre", "post"))
    if width % heads:
        raise SetupError(f"model.heads={heads} must divide model.width={width}.")
    steps, features = steps_and_features(input_shape, vocabulary, "A transformer")
    content = nn.Embedding(vocabulary, width) if vocabulary else nn.Linear(features, width)
    return CausalTransformer(
        Embedding(content, steps, width),
        [Block(width, heads, dropout, norm == "pre") for _ in range(depth)],
        nn.LayerNorm(width) if norm == "pre" else nn.Identity(),
        nn.Linear(width, outputs),
        per_position,
    )
