"""Hooks by which any model takes our batches and gives its logits alone.

A batch of tokens is one tensor, in which padding is negative. So a mask stays with
its sample through every split, shuffle and stack, and is taken out only as the model is called.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError

_MASKS = ("attention_mask", "mask")
_LOGITS = ("logits", "out")


def take_padding(model: nn.Module) -> None:
    taken = inspect.signature(model.forward).parameters
    if not (name := next((name for name in _MASKS if name in taken), None)):
        raise SetupError(
            f"The samples are padded, and {type(model).__name__}.forward takes no attention_mask. "
            "Give it that argument, which is true at the real tokens."
        )
    config: Any = getattr(model, "config", None)
    kind = torch.bool
    if hasattr(config, "get_text_config"):  # one of transformers', whose tokenizers give 0 and 1
        config = config.get_text_config()
        kind = torch.int64
    filler = getattr(config, "pad_token_id", None) or 0
    model.register_forward_pre_hook(partial(_with_mask, name, filler, kind), with_kwargs=True)


def _with_mask(
    name: str, filler: int, kind: torch.dtype, model: nn.Module, args: Any, kwargs: Any
) -> Any:
    if len(args) != 1 or kwargs:  # a caller who knows the model's own arguments
        return None
    real = args[0] >= 0
    return (torch.where(real, args[0], filler),), {name: real.to(kind)}


def take_segments(model: nn.Module, segments: Sequence[tuple[int, int]]) -> None:
    """`segments` are tokens with their types, as XLNet's tokenizer gives one to its class token."""
    if segments and "token_type_ids" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(partial(_with_segments, segments), with_kwargs=True)


def _with_segments(
    segments: Sequence[tuple[int, int]], model: nn.Module, args: Any, kwargs: Any
) -> Any:
    if len(args) != 1:
        return None
    types = sum((args[0] == token) * kind for token, kind in segments)
    return args, {"token_type_ids": types} | kwargs


def take_any_image_size(model: nn.Module) -> None:
    """Hugging Face's vision transformers have to be told to resize their table of positions."""
    if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(_interpolating, with_kwargs=True)


def _interpolating(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return args, {"interpolate_pos_encoding": True} | kwargs


def give_logits(model: nn.Module, outputs: int) -> None:
    model.register_forward_hook(partial(_logits_alone, outputs))


def _logits_alone(outputs: int, model: nn.Module, args: Any, output: Any) -> Any:
    return logits_in(output, outputs)


def logits_in(output: Any, outputs: int) -> Any:
    """The part that is named so, or else the only one with `outputs` entries in a row."""
    if isinstance(output, Tensor):
        return output
    parts = output._asdict() if hasattr(output, "_asdict") else output
    parts = dict(enumerate(parts)) if isinstance(parts, tuple | list) else parts
    parts = parts if isinstance(parts, Mapping) else getattr(parts, "__dict__", {})
    tensors = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
    found = [tensors[name] for name in _LOGITS if name in tensors][:1]
    found = found or [part for part in tensors.values() if part.shape[-1:] == (outputs,)]
    if len(found) != 1:
        raise SetupError(
            f"The model gives no single tensor, and {len(found)} of its outputs could be the "
            "logits. Return those alone, or under the name 'logits'."
        )
    return found[0]
