import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError
from fa_runner.options import Positive
from fa_runner.ranks import average_over_ranks
from fa_runner.rules.base import DRAWING, PROJECTING, TAPPING, Batch
from fa_runner.rules.pass_rule import Network, PassRule, Trace

PEER_SHARE = 0.03
PEER_MOMENTUM = 0.9


class FF(PassRule):
    """Forward-Forward (Hinton 2022), in the form of Löwe's code.

    The first layer also reads the true label or a wrong one, and each layer gets its input divided
    by its RMS. A layer descends the BCE of the logit Σ(h² − threshold), plus 0.03 times the
    variance over its units of their running mean activity. The activation's slope is taken as 1.

    The "auto" threshold lies midway between the sample's mean h² under its two labels. A fixed one,
    as published, cannot be met behind a norm, and drives ReLUs to zero at larger rates.

    The label's C entries are extra inputs, whose weights the rule owns. With `label="first_inputs"`
    they overwrite the model's first ones, as published for MNIST, whose border is empty.

    To classify, the label's entries are 1/C. The logits are the model's own, plus a linear map of
    the layers between the first and the last, which learns at `head_lr_scale` times the rate.
    """

    tapped = False
    per_layer = True
    needs_labels = True
    draws_at_taps = False
    ignores = DRAWING | PROJECTING | TAPPING

    def __init__(
        self,
        *,
        label: Literal["extra_inputs", "first_inputs"] = "extra_inputs",
        threshold: Positive | Literal["auto"] = "auto",
        head_lr_scale: Positive = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.threshold = threshold
        self.head_lr_scale = head_lr_scale
        self.overwrites = label == "first_inputs"

    def prepare(self, network: Network) -> None:
        names = [site.name for site in network.sites]
        if network.input_shape is None or not network.is_feedforward:
            raise SetupError(
                "FF shows a label beside one input of real numbers, and passes it up a chain of "
                "layers. That has no meaning for tokens, sequences or skip connections. "
                "Use a plain chain such as an MLP, or another rule, such as local."
            )
        if not names:
            raise SetupError(
                "FF trains hidden layers, and this model has none. Add one, or use BP."
            )
        inputs = math.prod(network.input_shape)
        if not self.overwrites:
            weights = nn.Linear(network.outputs, network.sites[0].shape[0], bias=False)
            self.label_weights = network.own("label", weights)
        elif inputs < 6 * network.outputs:
            raise SetupError(
                f"With label=first_inputs, FF writes over {network.outputs} of the input's "
                f"{inputs} numbers, which would lose too much of it. "
                "Leave the option label out."
            )
        means = nn.Module()
        for index, site in enumerate(network.sites):
            means.register_buffer(str(index), torch.full(site.shape[:1], 0.5))
        self.means = network.own("means", means)
        self.read = names[1:-1]
        if width := sum(math.prod(site.shape) for site in network.sites[1:-1]):
            head = nn.Linear(width, network.outputs, bias=False)
            nn.init.zeros_(head.weight)
            self.classifier = network.own("classifier", head, self.head_lr_scale)

    def train(self, network: Network, x: Tensor, y: Tensor) -> tuple[Any, Tensor]:
        classes = network.outputs
        logits = self._logits(self._pass(network, network.run, x))
        loss = network.loss(logits)
        batch = network.batch(logits)
        offsets = x.new_empty(len(x)).uniform_(1, classes, generator=network.generator()).long()
        labels = torch.cat([y.flatten(), (y.flatten() + offsets.clamp(max=classes - 1)) % classes])
        shown = labels[:, None] == torch.arange(classes, device=x.device)
        trace = self._pass(network, network.run, torch.cat([x, x]), shown.to(x.dtype))
        signals = {}
        for (name, h), mean in zip(trace.activities.items(), self.means.buffers(), strict=True):
            h = h.to(mean.dtype).requires_grad_()
            (signals[name],) = torch.autograd.grad(self._objective(h, mean, batch), h)
        network.backward(loss, signals)
        return network.output(logits), loss

    def predict(self, network: Network, x: Tensor) -> Any:
        return network.output(self._logits(self._pass(network, network.observe, x)))

    def _pass(
        self, network: Network, run: Callable[..., Trace], x: Tensor, labels: Tensor | None = None
    ) -> Trace:
        """Without `labels`, it shows each class alike."""
        rows = x.flatten(1)
        classes = network.outputs
        if labels is None:
            labels = x.new_full((len(x), classes), 1 / classes)
        if self.overwrites:
            shown = unit_size("input", torch.cat([labels, rows[:, classes:]], 1))
            return run(shown.view(x.shape), unit_size)
        shown = unit_size("input", torch.cat([labels, rows], 1))
        first = network.sites[0]
        offset = self.label_weights(shown[:, :classes])
        offset = offset.view(*offset.shape, *[1] * (len(first.shape) - 1))
        return run(shown[:, classes:].reshape(x.shape), unit_size, {first.name: offset})

    def _objective(self, h: Tensor, mean: Tensor, batch: Batch) -> Tensor:
        """One layer's, at the scale of the loop's loss. It moves the running `mean`."""
        squares = h.square().flatten(1)
        true, wrong = (squares - self._threshold_for(squares)).sum(1, keepdim=True).chunk(2)
        goodness = ((F.softplus(-true) + F.softplus(wrong)) * batch.weights).sum() / 2
        units = h[: len(true)].reshape(len(true), len(mean), -1).mean(2)
        scale = batch.total_weight
        own = (units * batch.weights).sum(0) / scale
        shared = own.detach().to(mean.dtype, copy=True)
        if not batch.probing:  # one rank may measure angles on its own
            average_over_ranks(shared)
        moved = mean.lerp_(shared, 1 - PEER_MOMENTUM) + (1 - PEER_MOMENTUM) * (own - own.detach())
        return goodness + PEER_SHARE * scale * moved.var(correction=0)

    def _threshold_for(self, squares: Tensor) -> float | Tensor:
        if self.threshold != "auto":
            return self.threshold
        true, wrong = squares.detach().mean(1, keepdim=True).chunk(2)
        return ((true + wrong) / 2).repeat(2, 1)

    def _logits(self, trace: Trace) -> Tensor:
        if not self.read:
            return trace.logits
        rows = [unit_size(name, trace.activities[name]).flatten(1) for name in self.read]
        return trace.logits + self.classifier(torch.cat(rows, 1))


def unit_size(name: str, h: Tensor) -> Tensor:
    """Hides a layer's goodness from the next, which has to find evidence of its own."""
    return h / (h.square().mean(tuple(range(1, h.ndim)), keepdim=True).sqrt() + 1e-8)
