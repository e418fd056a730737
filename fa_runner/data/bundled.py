"""Data sets that need no download."""

import math

import torch

from fa_runner.data.samples import InMemory, Source
from fa_runner.streams import stream

_TEN = [str(label) for label in range(10)]


def digits() -> Source:
    """The 8×8 digits of Alpaydin and Kaynak, which ship with scikit-learn."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    images = torch.tensor(bunch.images / 16, dtype=torch.float32)[..., None]
    samples = InMemory(images, torch.tensor(bunch.target).long())
    return Source(samples, None, _TEN, "scikit-learn", is_built_in=True)


def synth_regression(train_samples: int = 5000, test_samples: int = 1000) -> Source:
    """Frenkel et al. 2019: 256 inputs from N(μ, 1); target i is cos(mean(x) − π/2 + iπ/9)."""
    generator, samples = stream(0, "synth_regression"), train_samples + test_samples
    centres = torch.empty(samples, 1).uniform_(-math.pi, math.pi, generator=generator)
    inputs = centres + torch.randn(samples, 256, generator=generator)
    targets = (inputs.mean(1, keepdim=True) - math.pi / 2 + torch.arange(10) * math.pi / 9).cos()
    return _split(inputs, targets, train_samples, None)


def synth_classification(train_samples: int = 25000, test_samples: int = 5000) -> Source:
    """Frenkel et al. 2019: ten classes, each of five clusters in 256 dimensions."""
    from sklearn.datasets import make_classification

    inputs, labels = make_classification(
        train_samples + test_samples,
        n_features=256,
        n_informative=128,
        n_redundant=0,
        n_classes=10,
        n_clusters_per_class=5,
        class_sep=4.5,
        random_state=0,
    )
    return _split(torch.tensor(inputs).float(), torch.tensor(labels).long(), train_samples, _TEN)


def _split(
    inputs: torch.Tensor, targets: torch.Tensor, train: int, classes: list[str] | None
) -> Source:
    parts = InMemory(inputs[:train], targets[:train]), InMemory(inputs[train:], targets[train:])
    return Source(*parts, classes, "generated", is_built_in=True)
