"""A rule in Hugging Face's `Trainer`."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError
from fa_runner.files import replacing
from fa_runner.hooks.attached import AttachedRule, require_attached

try:
    from transformers import TrainerCallback
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
except ImportError as error:
    raise ImportError(
        "HuggingFaceCallback needs transformers: install the extra `transformers`."
    ) from error

_FILE = "rule.pt"
_IGNORED = -100


class HuggingFaceCallback(TrainerCallback):
    """Gives the rule each batch's labels and the factor on the loss, and checkpoints it.

    `resume_from` is needed only for a checkpoint that is not under the run's `output_dir`.
    """

    def __init__(
        self, rule: AttachedRule, *, resume_from: str | PathLike[str] | None = None
    ) -> None:
        require_attached(rule, "HuggingFaceCallback")
        if not rule.suits_wrappers:
            raise SetupError(
                f"Trainer makes one plain backward pass, which does not suit {rule.name} as it is "
                "set up. Use a loop of your own, with rule.backward."
            )
        self._rule, self._resume_from = rule, resume_from
        rules = rule.plan.assignment.rules()
        self._needs_labels = any(r.tapped and (r.needs_targets or r.needs_size) for r in rules)
        causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        classes = {kind.__name__ for m in rule.model.modules() for kind in type(m).__mro__}
        self._predicts_next = bool(classes & causal)
        self._handles: list[Any] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.on_train_end()
        model = self._rule.model
        # A callback is not shown the batch, but the model is.
        self._handles = [
            model.register_forward_pre_hook(self._give_targets, prepend=True, with_kwargs=True),
            model.register_forward_hook(self._watch_loss, with_kwargs=True),
        ]
        if state.global_step:
            path = Path(self._resume_from or _checkpoint(args, state), _FILE)
            if not path.is_file():
                raise SetupError(
                    f"Training resumes, but there is no {path} with the rule's state. "
                    "Name the checkpoint with HuggingFaceCallback(rule, resume_from=...)."
                )
            self._rule.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))

    def on_train_end(self, *args: Any, **others: Any) -> None:
        for handle in self._handles:
            handle.remove()

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.should_save:
            with replacing(_checkpoint(args, state) / _FILE) as file:
                torch.save(self._rule.state_dict(), file)

    def _targets(self, kwargs: dict[str, Any]) -> Tensor | None:
        labels = kwargs.get("labels")
        if labels is None or not self._predicts_next:
            return labels
        return F.pad(labels[:, 1:], (0, 1), value=_IGNORED)

    def _give_targets(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not (model.training and torch.is_grad_enabled()):
            return
        if (targets := self._targets(kwargs)) is not None:
            self._rule.set_targets(targets)
        elif self._needs_labels:
            raise RuntimeError(
                f"{self._rule.name} needs the model to be called with `labels`. Trainer keeps them "
                "back under label_smoothing_factor and compute_loss_func, so do without those."
            )

    def _watch_loss(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        targets = self._targets(kwargs)
        if self._needs_labels and targets is not None and output[0].requires_grad:
            share = _share_in_loss(output[0], output[1], targets, kwargs.get("num_items_in_batch"))
            output[0].register_hook(partial(self._set_scale, share))

    def _set_scale(self, share: Tensor | float, gradient: Tensor) -> None:
        """The gradient at the loss is whatever accumulation and a GradScaler have made of it."""
        self._rule.loss_scale = gradient.detach() * share


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


@torch.no_grad()
def _share_in_loss(loss: Tensor, logits: Tensor, targets: Tensor, items: Any) -> Tensor | float:
    """Some models divide by the labels of all accumulated batches, and others by their own."""
    if items is None or targets.is_floating_point() or logits.shape[:-1] != targets.shape:
        return 1.0
    mean = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=_IGNORED)
    share = (targets != _IGNORED).sum() / items
    return torch.where((loss - share * mean).abs() < (loss - mean).abs(), share, 1.0)
