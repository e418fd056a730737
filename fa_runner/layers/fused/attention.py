"""`nn.MultiheadAttention`, with its projections open to hooks."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.layers.fused.unfuse import UnfusedForward, is_parameter

_SEPARATE_WEIGHTS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
_PARAMETERS = "in_proj_weight in_proj_bias out_proj_weight out_proj_bias bias_k bias_v".split()  # noqa: SIM905
_OPTIONS = ("key_padding_mask", "need_weights", "attn_mask", "average_attn_weights", "is_causal")


class UnfusedAttention(UnfusedForward):
    def __init__(self, name: str, module: nn.MultiheadAttention) -> None:
        super().__init__(name, module)
        if module.kdim == module.vdim == module.embed_dim:
            self.add_projection("in_proj_weight", "in_proj_bias")
        else:
            for weight in _SEPARATE_WEIGHTS:
                self.add_projection(weight, None)
        self.projections["out_proj"] = module.out_proj
        self._computes |= not is_parameter(module.out_proj, "weight")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        attention = self.module
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint: pass attn_mask as well.")
        batched = query.ndim == 3
        q, k, v = self._project(query, key, value)
        if not batched:
            q = q[None]
            k = k[None]
            v = v[None]
        elif not attention.batch_first:
            q = q.transpose(0, 1)
            k = k.transpose(0, 1)
            v = v.transpose(0, 1)
        mask = self._mask(attn_mask, key_padding_mask, q)
        k = self._extend(k, attention.bias_k)
        v = self._extend(v, attention.bias_v)
        if mask is not None:
            mask = F.pad(mask, (0, k.shape[1] - mask.shape[-1]))
        q, k, v = (t.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for t in (q, k, v))

        dropout = attention.dropout if attention.training else 0.0
        weights = None
        if need_weights:
            scores = q @ k.mT * q.shape[-1] ** -0.5
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)

        # Position-major, as PyTorch lays it out: a dropout mask that follows depends on that.
        output = attention.out_proj(mixed.permute(2, 0, 1, 3).flatten(2))
        if not batched:
            return output[:, 0], None if weights is None else weights[0]
        return output.transpose(0, 1) if attention.batch_first else output, weights

    def in_place_of(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is not F.multi_head_attention_forward:
            return None
        attention = self.module
        given = signature(func).bind(*args, **kwargs).arguments
        weights = [given.get(name) for name in (*_PARAMETERS, *_SEPARATE_WEIGHTS)]
        settings = given["num_heads"], given["add_zero_attn"], given["dropout_p"]
        own = attention.num_heads, attention.add_zero_attn, attention.dropout
        if settings != own or given["static_k"] is not None or not self.holds(weights):
            return None
        inputs = [given[name] for name in ("query", "key", "value")]
        flipped = attention.batch_first and inputs[0].ndim == 3
        laid_out = {id(x): x.transpose(0, 1) if flipped else x for x in inputs}
        query, key, value = (laid_out[id(x)] for x in inputs)
        options = {name: given[name] for name in _OPTIONS if name in given}
        output, scores = self.forward(query, key, value, **options)
        return output.transpose(0, 1) if flipped else output, scores

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        if "in_proj_weight" in self.projections:
            project = self.projections["in_proj_weight"]
            query, key, value = inputs
            from_query = project(query)
            from_key = from_query if key is query else project(key)
            from_value = from_key if value is key else project(value)
            return [t.chunk(3, -1)[i] for i, t in enumerate((from_query, from_key, from_value))]
        parts = [self.projections[w](x) for w, x in zip(_SEPARATE_WEIGHTS, inputs, strict=True)]
        if self.module.in_proj_bias is None:
            return parts
        return [p + b for p, b in zip(parts, self.module.in_proj_bias.chunk(3), strict=True)]

    def _extend(self, keys: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            keys = torch.cat([keys, learned.expand(len(keys), 1, -1)], dim=1)
        return F.pad(keys, (0, 0, 0, 1)) if self.module.add_zero_attn else keys

    def _mask(self, mask: Tensor | None, padding: Tensor | None, query: Tensor) -> Tensor | None:
        """One additive mask that broadcasts to (batch, heads, queries, keys)."""
        if mask is not None:
            mask = _additive(mask, query.dtype)
            mask = mask.unflatten(0, (len(query), -1)) if mask.ndim == 3 else mask
        if padding is None:
            return mask
        padding = _additive(padding, query.dtype).reshape(len(query), 1, 1, -1)
        return padding if mask is None else mask + padding


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
