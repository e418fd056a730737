from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fa_runner.errors import SetupError, first_line
from fa_runner.layers.calls import full_precision
from fa_runner.options import Positive
from fa_runner.ranks import average_over_ranks, replica
from fa_runner.rules.feedback import Feedback
from fa_runner.rules.pass_rule import Network, PassRule
from fa_runner.rules.tap_rule import Visit


class FDFA(PassRule):
    """Forward DFA (Bacho and Chu 2024): h receives eB, and B has the gradient B − dᵀv / N.

    In a forward-mode pass each tap adds normal noise v to its tangent, and d is the logits'. So B
    tends from zero to the mean Jacobian, stepped by an Adam of its own at `feedback_lr`.
    """

    refuses = frozenset()
    needs_targets = reads_loss = draws_at_taps = False

    def __init__(self, *, feedback_lr: Positive = 1e-4, **options: Any) -> None:
        super().__init__(**options)
        self.distribution = replace(self.distribution, gain=0.0)
        self.feedback_lr = feedback_lr

    def prepare(self, network: Network) -> None:
        self.feedback = {site.name: network.draw(site.name, site.shape) for site in network.sites}
        for link in self.feedback.values():
            link.state |= {name: torch.zeros_like(link.matrix) for name in ("mean", "square")}
            link.state["steps"] = link.matrix.new_zeros((), dtype=torch.int64)

    def signal(self, visit: Visit) -> Tensor:
        return self.feedback[visit.name].project(visit.error)

    def train(self, network: Network, x: Any, y: Tensor) -> tuple[Any, Tensor]:
        if any(torch.finfo(link.matrix.dtype).bits < 32 for link in self.feedback.values()):
            raise SetupError(
                "FDFA needs float32: 16 bits would round away the small steps of its feedback. "
                "Keep the weights in float32, with model.float(), and use autocast."
            )
        jacobians = self._estimate_jacobians(network, x) if self.feedback else {}
        trace = network.run(x)
        network.backward(loss := network.loss(trace))
        if not network.batch(trace).probing:
            for name, jacobian in jacobians.items():
                average_over_ranks(jacobian)
                self._step(self.feedback[name], self.feedback[name].matrix - jacobian)
        return trace.output, loss

    def _estimate_jacobians(self, network: Network, x: Any) -> dict[str, Tensor]:
        noise: dict[str, Tensor] = {}

        def perturb(name: str, activity: Tensor) -> Tensor:
            h, tangent = forward_ad.unpack_dual(activity)
            v = noise[name] = self.feedback[name].normal(h.shape, replica()).to(h.dtype)
            return forward_ad.make_dual(h.detach(), v if tangent is None else tangent.detach() + v)

        # Under autocast, a normalisation's tangent gets another type than its value.
        with forward_ad.dual_level(), full_precision(next(iter(self.feedback.values())).matrix):
            try:
                d = forward_ad.unpack_dual(network.observe(x, perturb).logits).tangent
            except NotImplementedError as error:
                raise SetupError(
                    "FDFA needs forward-mode derivatives, which a function in this model lacks: "
                    f"{first_line(error)} Give that function a jvp, or use DFA or DKP."
                ) from error
        return {name: network.correlate(name, d.detach(), v) for name, v in noise.items()}

    def _step(self, link: Feedback, gradient: Tensor) -> None:
        state = link.state
        steps = link.state["steps"].add_(1).to(gradient.dtype)
        mean = state["mean"].lerp_(gradient, 0.1) / (1 - 0.9**steps)
        square = state["square"].lerp_(gradient.square(), 0.001) / (1 - 0.999**steps)
        link.matrix.addcdiv_(mean, square.sqrt_().add_(1e-8), value=-self.feedback_lr)
