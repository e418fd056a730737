"""What guessing achieves on a run's own targets, without a look at the inputs.

A level is the score that a lucky guesser reaches about once in a hundred times on the test split,
so it lies further from the plain expectation when the split is small.
"""

import contextlib
import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.data.batches import Split, Splits
from fa_runner.data.source import IGNORED
from fa_runner.store.format import ACCURACY, F1, LOSS, PERPLEXITY, R2
from fa_runner.streams import stream
from fa_runner.training.tasks import Classification, Multilabel, Positions, Regression, Task

_LUCK = 2.33  # standard deviations
_SHUFFLES = 20
_TINY = 1e-6  # stands for a probability of 0


def chance_of(task: Task, splits: Splits) -> dict[str, Any]:
    """The entry of result.json. A run is at chance if it passes none of the `levels`."""
    train = _targets(splits.train)
    test = _targets(splits.test)
    levels = _levels(task, train, test)
    # A perplexity shows any learning, and guesses for all positions would take much memory.
    if levels and task.own_metric and task.own_metric.selects and not isinstance(task, Positions):
        levels |= _own_level(task, test)
    return {
        "levels": levels,
        "train_loss": None if task.own_loss else _constant_loss(task, train),
        "train_rows": len(train),
    }


def accuracy_level(counts: Tensor) -> float:
    """Of the best guesser between always naming the largest class and drawing by frequency."""
    shares = counts / counts.sum()
    largest = F.one_hot(shares.argmax(), len(shares)).double()
    guesses = largest.lerp(shares, torch.linspace(0, 1, 33).double()[:, None].square())
    variance = (guesses * (1 - guesses)) @ shares / counts.sum()
    return 100 * min(1.0, float((guesses @ shares + _LUCK * variance.sqrt()).max()))


def _targets(split: Split) -> Tensor:
    """As they are learned: one class for each row that counts, or rows of numbers."""
    stored = split.samples.targets
    targets = stored[split.rows.to(stored.device)]
    if not targets.is_floating_point():
        return targets[targets != IGNORED].cpu()
    if split.target_scaling:
        targets = split.target_scaling.to(targets.device)(targets)
    return targets.cpu().double()


def _levels(task: Task, train: Tensor, test: Tensor) -> dict[str, float]:
    if isinstance(task, Positions):
        return {PERPLEXITY.name: _perplexity_level(_counts(task, train), test)}
    if isinstance(task, Classification):
        return {ACCURACY.name: accuracy_level(_counts(task, test))}
    if isinstance(task, Multilabel):
        return {F1.name: _f1_level(test > 0)}
    if isinstance(task, Regression):
        # The square of the correlation that unrelated predictions can have by luck.
        explained = _LUCK**2 / (len(test) + _LUCK**2)
        if task.own_loss or task.loss_name != "mse":
            return {R2.name: explained}
        return {R2.name: explained, LOSS.name: (1 - explained) * _constant_loss(task, test)}
    return {}


def _counts(task: Task, labels: Tensor) -> Tensor:
    return labels.bincount(minlength=task.shapes[0][-1]).double()


def _perplexity_level(counts: Tensor, test: Tensor) -> float:
    """Of the training set's frequencies, with Witten and Bell's share for what it lacks."""
    seen = counts.count_nonzero()
    probabilities = (counts + seen / len(counts)) / (counts.sum() + seen)
    surprise = -probabilities[test].log()
    return math.exp(surprise.mean() - _LUCK * surprise.std(correction=0) / math.sqrt(len(test)))


def _f1_level(present: Tensor) -> float:
    """Of always naming the commonest labels, as many of them as scores best."""
    hits = present.sum(0).sort(descending=True).values.cumsum(0).double()
    named = len(present) * torch.arange(1, len(hits) + 1)
    best = float((2 * hits / (named + hits[-1])).max())
    return 100 * min(1.0, best + _LUCK * math.sqrt(best * (1 - best) / max(1, float(hits[-1]))))


def _means(task: Task, targets: Tensor) -> Tensor:
    """Each class's share, or each column's mean."""
    return targets.mean(0) if targets.is_floating_point() else _counts(task, targets) / len(targets)


def _constant_loss(task: Task, targets: Tensor) -> float:
    """The built-in loss of the best prediction that is the same for all rows."""
    means = _means(task, targets)
    if task.loss_name == "ce":
        return float(torch.special.entr(means).sum())
    if task.loss_name == "bce":
        return float((torch.special.entr(means) + torch.special.entr(1 - means)).mean())
    if targets.is_floating_point():
        return float(targets.var(0, correction=0).mean())
    return float((means * (1 - means)).mean())


def _own_level(task: Task, test: Tensor) -> dict[str, float]:
    """A user's score, such as an AUC, may show learning where the accuracy shows none.

    Its level is that of a constant prediction, or of the right answers in a shuffled order.
    """
    own = task.own_metric
    assert own is not None
    means = _means(task, test)
    answers = test if test.is_floating_point() else F.one_hot(test, len(means))
    targets = test.float() if test.is_floating_point() else test

    def merit(guesses: Tensor) -> float:
        output = _output_for(task, guesses.float())
        truth = targets
        if isinstance(task, Regression):
            output, truth = task.for_own_metric(output, truth)
        return own.metric.merit(own(output, truth, task.predictions(output)))

    generator = stream(0, "chance")
    orders = (torch.randperm(len(test), generator=generator) for _ in range(_SHUFFLES))
    # A metric need not be defined for guesses, and that is no fault of the run.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shuffled = torch.tensor([merit(answers[order]) for order in orders])
        lucky = float(shuffled.mean() + _LUCK * shuffled.std())
        best = max(filter(math.isfinite, [lucky, merit(means.expand(answers.shape))]))
        return {own.metric.name: own.metric.merit(best)}
    return {}


def _output_for(task: Task, guesses: Tensor) -> Tensor:
    """What a model would give to predict these probabilities or amounts."""
    if task.loss_name == "ce":
        return guesses.clamp(min=_TINY).log()
    return guesses.logit(_TINY) if task.loss_name == "bce" else guesses
