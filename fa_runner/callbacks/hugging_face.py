"""A rule in Hugging Face's `Trainer`."""

import inspect
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError
from fa_runner.files import replacing
from fa_runner.graph.ports import hook_output
from fa_runner.hooks.attached import AttachedRule, require_attached
from fa_runner.hooks.state import TRAINER
from fa_runner.layers.calls import untouched

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "HuggingFaceCallback needs transformers: install the extra `transformers`."
    ) from error

_FILE = "rule.pt"
_IGNORED = -100


class HuggingFaceCallback(TrainerCallback):
    """Gives the rule each batch's labels, and checkpoints it.

    `resume_from` is needed only for a checkpoint that is not under the run's `output_dir`.
    """

    def __init__(
        self, rule: AttachedRule, *, resume_from: str | PathLike[str] | None = None
    ) -> None:
        require_attached(rule, "HuggingFaceCallback")
        if not rule.traits.suits_wrappers:
            raise SetupError(
                f"Trainer makes one plain backward pass, which does not suit {rule.name} as it is "
                "set up. Use a loop of your own, with rule.backward."
            )
        self._rule = rule
        self._resume_from = resume_from
        self._shifts: bool | None = None  # until a batch has shown it
        self._trainer: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self.on_train_end()
        # A callback is not shown the batch, and with a loss of its own Trainer keeps the labels
        # from the model too. Its `compute_loss` is given both.
        trainer = self._trainer = _calling_trainer()
        trainer.compute_loss = partial(self._compute_loss, trainer.compute_loss)
        if state.global_step:
            path = Path(self._resume_from or _checkpoint(args, state), _FILE)
            if not path.is_file():
                raise SetupError(
                    f"Training resumes, but there is no {path} with the rule's state. "
                    "Name the checkpoint with HuggingFaceCallback(rule, resume_from=...)."
                )
            self._rule.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))

    def on_train_end(self, *args: Any, **others: Any) -> None:
        if trainer := self._trainer:
            trainer.compute_loss = trainer.compute_loss.args[0]
            self._trainer = None
            self._rule.loop.drop_targets()

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.should_save:
            with replacing(_checkpoint(args, state) / _FILE) as file:
                torch.save(self._rule.state_dict(), file)

    def _compute_loss(
        self, compute: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        rule = self._rule
        labels = inputs.get("labels")
        if not (rule.model.training and torch.is_grad_enabled()):
            return compute(model, inputs, *args, **kwargs)
        if labels is not None:
            if self._shifts is None and self._may_shift(labels):
                self._find_shift(lambda: compute(rule.model, dict(inputs), *args, **kwargs), labels)
            rule.loop.set_targets(_shifted(labels) if self._shifts else labels, None, None, TRAINER)
        loss = compute(model, inputs, *args, **kwargs)
        if isinstance(loss, Tensor) and loss.requires_grad:
            # The gradient at the loss is whatever accumulation and a GradScaler have made of it.
            loss.register_hook(rule.loop.set_trainer_scale)
        return loss

    def _may_shift(self, labels: Tensor) -> bool:
        readout = self._rule.plan.readout
        if readout is None or not readout.per_position:
            return False
        return labels.ndim == 2 and readout.is_labels(labels)

    def _find_shift(self, compute_loss: Callable[[], Tensor], labels: Tensor) -> None:
        """In a trial pass. The error at the logits is negative at the wanted classes."""
        rule = self._rule
        found = []
        assert rule.plan.readout is not None

        def keep(logits: Tensor) -> Tensor:
            found.append(logits.detach().requires_grad_())
            return found[-1].clone()

        handle = hook_output(rule.model.get_submodule(rule.plan.readout.module), keep)
        try:
            with rule.paused(), untouched(rule.model):
                (error,) = torch.autograd.grad(compute_loss(), found[-1])
        finally:
            handle.remove()
        if error.shape[:-1] != labels.shape:
            self._shifts = False
            return
        plain, shifted = (_error_at(error, targets) for targets in (labels, _shifted(labels)))
        if abs(plain - shifted) > 1e-3 * abs(plain + shifted):
            self._shifts = shifted < plain


def _calling_trainer() -> Any:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise SetupError("HuggingFaceCallback works only as a callback of a transformers.Trainer.")
    return frame.f_locals["self"]


def _shifted(labels: Tensor) -> Tensor:
    """Each position's target is the next one's label."""
    return F.pad(labels[:, 1:], (0, 1), value=_IGNORED)


def _error_at(error: Tensor, labels: Tensor) -> float:
    labels = labels.to(error.device)[..., None]
    known = (labels >= 0) & (labels < error.shape[-1])
    return float((error.gather(-1, labels * known).float() * known).sum())


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")
