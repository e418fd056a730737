"""A language model that answers a prompt: at one position, and with the label words' logits alone.

It stays the library's own class, and its modules keep their names.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError, first_line
from fa_runner.models.published import heads


class _Answer:
    """Hooks that find each sample's position in its tokens, and give the head that one alone."""

    def __init__(self, mask_token: int | None) -> None:
        self.mask_token = mask_token
        self.positions = torch.zeros(0, dtype=torch.int64, device="cpu")

    def find(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        tokens = _tokens_in(args, kwargs)
        if self.mask_token is not None:
            self.positions = (tokens == self.mask_token).long().argmax(1)
            return
        real = kwargs.get("attention_mask")
        real = tokens >= 0 if real is None else real
        self.positions = (real * torch.arange(tokens.shape[1], device=tokens.device)).argmax(1)

    def pick(self, module: nn.Module, args: Any) -> Any:
        if not args or args[0].ndim != 3:  # an earlier part of the head has picked it
            return None
        hidden = args[0]
        samples = torch.arange(len(hidden), device=hidden.device)
        return hidden[samples, self.positions], *args[1:]


def _tokens_in(args: Any, kwargs: Any) -> Tensor:
    tokens = args[0] if args else kwargs.get("input_ids")
    if tokens is None:
        raise SetupError("A model under a prompt needs input_ids, to find where it answers.")
    return tokens


def require_masks(model: nn.Module, prompt: Mapping[str, Any]) -> None:
    """For a model that a user calls. Without its mask, a text would be read at its first token."""
    if prompt["mask_token"] is not None:
        model.register_forward_pre_hook(partial(_require_masks, prompt), with_kwargs=True)


def _require_masks(prompt: Mapping[str, Any], model: nn.Module, args: Any, kwargs: Any) -> None:
    counts = (_tokens_in(args, kwargs) == prompt["mask_token"]).sum(1)
    if not torch.compiler.is_compiling() and (counts != 1).any():
        raise SetupError(
            f"This model answers the prompt {prompt['template']!r}, so each text needs one mask. "
            "load_model(folder, raw=True) puts the prompt around a text."
        )


def answer_with_words(model: Any, prompt: Mapping[str, Any], arch: str) -> None:
    """`prompt` is that of the data's encoding."""
    tokens = list(prompt["tokens"])
    mask_token = prompt["mask_token"]
    if model.device.type == "meta":
        _convert(model, tokens, mask_token)
        return
    # Heads differ, so each is held against the library's own logits.
    example = torch.tensor([[*tokens[:2], tokens[0] if mask_token is None else mask_token]])
    expected = _logits(model, example)[:, -1, tokens]
    try:
        _convert(model, tokens, mask_token)
        torch.testing.assert_close(_logits(model, example), expected, rtol=1e-3, atol=1e-3)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise SetupError(
            f"The output layer of {arch} cannot be cut down to the label words "
            f"({first_line(error)}). Use another model, or no dataset.prompt."
        ) from error


@torch.no_grad()
def _logits(model: Any, tokens: Tensor) -> Tensor:
    return model.eval()(tokens).logits


def _convert(model: Any, tokens: Sequence[int], mask_token: int | None) -> None:
    _keep_rows(model, tokens)
    heads.mark_output(model, is_new=False)
    answer = _Answer(mask_token)
    model.register_forward_pre_hook(answer.find, with_kwargs=True)
    for part in model.children():
        if part is not model.base_model:
            part.register_forward_pre_hook(answer.pick)


@torch.no_grad()
def _keep_rows(model: Any, tokens: Sequence[int]) -> None:
    """The new layer shares nothing with the embeddings, and holds the only bias."""
    whole = model.get_output_embeddings()
    if not isinstance(whole, nn.Linear):
        raise TypeError("it is no linear layer")
    name = next(name for name, module in model.named_modules() if module is whole)
    owner = model.get_submodule(name.rpartition(".")[0])
    # Some heads keep the bias beside the layer: as a second name for its own, or to add it.
    beside = getattr(owner, "bias", None)
    bias = beside if whole.bias is None else whole.bias
    layer = nn.Linear(whole.in_features, len(tokens), bias=bias is not None)
    layer.weight.copy_(whole.weight[list(tokens)])
    if bias is not None:
        layer.bias.copy_(bias[list(tokens)])
    if beside is not None:
        del owner.bias
        owner.bias = 0.0
    model.set_submodule(name, layer)
    # A saved adapter holds what training has added to these.
    model.published_rows = {key: rows.clone() for key, rows in layer.state_dict().items()}
    model.published_outputs = whole.out_features
    model.config.tie_word_embeddings = False
    if list(heads.output_layers(model)) != [name]:
        raise TypeError("it is not the last layer")
