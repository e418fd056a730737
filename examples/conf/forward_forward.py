"""Forward-Forward (Hinton 2022), as a rule that owns its pass and its prediction.

fa-run --config-dir examples/conf mode=FF dataset=mnist
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import fa_runner
from fa_runner.rules import Network, Trace


class ForwardForward(fa_runner.PassRule):
    """Each block learns to be more active when the input shows its true label than a wrong one.

    The label is written over the input's first entries. The output layer learns to classify an
    input that shows no label; it only serves to pick wrong labels that are hard to tell.
    """

    name = "FF"

    def __init__(self, *, threshold: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.threshold = threshold

    def prepare(self, network: Network) -> None:
        shape = network.input_shape
        if shape is None or torch.Size(shape).numel() <= network.outputs:
            raise fa_runner.SetupError("FF needs an input of real numbers with room for a label.")

    def train(self, network: Network, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if y.is_floating_point():
            raise fa_runner.SetupError("FF needs class labels.")
        true = F.one_hot(y, network.outputs).to(x.dtype)
        neutral = network.run(showing(x, torch.full_like(true, 1 / network.outputs)), unit_size)
        loss = network.loss(neutral)

        # Adding Gumbel noise and taking the largest draws from the softmax.
        scores = neutral.logits.detach().float()
        scores = scores - torch.empty_like(scores).exponential_().log()
        wrong = F.one_hot(scores.masked_fill(true > 0, -torch.inf).argmax(1), network.outputs)

        both = network.run(torch.cat([showing(x, true), showing(x, wrong.to(x.dtype))]), unit_size)
        good, bad = (goodness(both) - self.threshold).chunk(2)
        local = (F.softplus(-good) + F.softplus(bad)).mean(0).sum()
        network.backward(loss + local * network.batch(neutral).loss_scale)
        return neutral.output, loss

    def predict(self, network: Network, x: Tensor) -> Tensor:
        """The logit of a label is the goodness that it brings about."""
        labels = torch.eye(network.outputs, dtype=x.dtype, device=x.device)
        traces = (network.observe(showing(x, t.expand(len(x), -1)), unit_size) for t in labels)
        return torch.stack([goodness(trace).sum(1) for trace in traces], 1)


def showing(x: Tensor, labels: Tensor) -> Tensor:
    rows = x.flatten(1)
    shown = labels * rows.amax(1, keepdim=True)
    return torch.cat([shown, rows[:, labels.shape[1] :]], 1).view(x.shape)


def goodness(trace: Trace) -> Tensor:
    """Each sample's mean squared activity, with a column for each tap."""
    return torch.stack([h.flatten(1).square().mean(1) for h in trace.activities.values()], 1)


def unit_size(name: str, h: Tensor) -> Tensor:
    """Hides a block's goodness from the next, which has to find evidence of its own."""
    return F.rms_norm(h, h.shape[1:], eps=1e-8)
