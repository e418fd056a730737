"""Rules that teach each layer of an MLP from forward passes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.by_hand.chain import Chain, Pass, parameters_of


def pepita(rule: str, chain: Chain) -> Pass:
    x = chain.x.flatten(1)
    feedback = torch.randn(chain.classes, x.shape[1]) / 100

    @torch.no_grad()
    def train() -> None:
        first = chain.activities()
        second = [x.addmm(chain.error(chain.output(first[-1])), feedback)]
        for block in chain.blocks:
            second.append(block(second[-1]))
        deltas = [h - moved for h, moved in zip(first, second[1:], strict=True)]
        deltas.append(chain.error(chain.output(second[-1])))
        for layer, inputs, delta in zip(chain.layers, second, deltas, strict=True):
            layer.weight.grad = delta.div_(len(x)).T @ inputs
            layer.bias.grad = delta.sum(0)

    return Pass(train, [], [feedback])


def forward_forward(rule: str, chain: Chain) -> Pass:
    *hidden, output = chain.layers
    x = chain.x.flatten(1)
    classes = chain.classes
    label_weights = nn.Linear(classes, hidden[0].out_features, bias=False)
    classifier = nn.Linear(sum(it.out_features for it in hidden[1:-1]), classes, bias=False)
    means = [torch.full((layer.out_features,), 0.5) for layer in hidden]

    def run(rows: Tensor, labels: Tensor) -> tuple[list[Tensor], ...]:
        """Each layer's z, its h, and that h at unit size."""
        shown = _unit_size(torch.cat([labels, rows], 1))
        sums = [hidden[0](shown[:, classes:]) + label_weights(shown[:, :classes])]
        activities = []
        units = []
        for activation, above in zip(chain.activations, [*hidden[1:], None], strict=True):
            activities.append(activation(sums[-1].detach()))
            units.append(_unit_size(activities[-1]))
            if above is not None:
                sums.append(above(units[-1]))
        return sums, activities, units

    def train() -> None:
        with torch.no_grad():
            *_, units = run(x, x.new_full((len(x), classes), 1 / classes))
        loss = chain.loss(output(units[-1]) + classifier(torch.cat(units[1:-1], 1)))
        wrong = (chain.y + x.new_empty(len(x)).uniform_(1, classes).long()) % classes
        labels = F.one_hot(torch.cat([chain.y, wrong]), classes).to(x.dtype)
        sums, activities, _ = run(torch.cat([x, x]), labels)
        pairs = zip(activities, means, strict=True)
        objective = sum(_objective(h.requires_grad_(), mean) for h, mean in pairs)
        signals = torch.autograd.grad(objective, activities)
        torch.autograd.backward([loss, *sums], [None, *signals])

    return Pass(train, parameters_of([label_weights, classifier]))


def _unit_size(h: Tensor) -> Tensor:
    return h / (h.square().mean(1, keepdim=True).sqrt() + 1e-8)


def _objective(h: Tensor, mean: Tensor) -> Tensor:
    """FF's, for one layer. It moves the running `mean`."""
    true, wrong = h.square().sum(1).chunk(2)
    threshold = (true + wrong).detach() / 2
    goodness = (F.softplus(threshold - true) + F.softplus(wrong - threshold)).mean() / 2
    moved = mean.clone().lerp(h[: len(true)].mean(0), 0.1)
    mean.copy_(moved.detach())
    return goodness + 0.03 * moved.var(correction=0)


def soft_hebb(rule: str, chain: Chain) -> Pass:
    """The unsupervised phase. It changes the weights itself, and leaves no gradient."""

    @torch.no_grad()
    def train() -> None:
        h = chain.x.flatten(1)
        for layer, activation in zip(chain.layers[:-1], chain.activations, strict=True):
            w = layer.weight
            u = h @ w.T
            y = (10 * u).softmax(1)
            winner = u.argmax(1, keepdim=True)
            y = (-y).scatter_(1, winner, y.gather(1, winner))
            change = (y.T @ h).addcmul_((y * u).sum(0)[:, None], w, value=-1)
            rates = 0.01 * (w.norm(dim=1, keepdim=True) - 1).abs().sqrt()
            w.addcmul_(change, rates / change.abs().max().clamp(min=1e-30))
            h = activation(u + layer.bias)
        chain.loss(chain.output(h))

    return Pass(train)
