"""ZCA whitening of an image's patches, which comes to one convolution."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.errors import SetupError

SAMPLED_NUMBERS = 2**23  # how much of the training set the filter is fitted to
_DAMPING = 0.01  # of the mean eigenvalue, so that the faintest patterns, which are noise, stay so


def fit_filter(images: Tensor, side: int) -> Tensor:
    """The rows of (covariance + damping)^-½ that give a patch's centre, at unit output variance."""
    if images.ndim != 4 or side % 2 == 0 or side > min(images.shape[2:]):
        raise SetupError(
            f"dataset.whiten_patches={side} must be odd, and needs images at least that large. "
            f"The inputs have the shape {tuple(images.shape[1:])}."
        )
    patches = F.unfold(images, side, stride=side).transpose(1, 2).flatten(0, 1).double()
    covariance = torch.atleast_2d(patches.T.cov(correction=0))
    values, vectors = torch.linalg.eigh(covariance)
    if values.mean() <= 0:
        raise SetupError("dataset.whiten_patches needs images that vary, and these are all alike.")
    inverse_root = (vectors * (values + _DAMPING * values.mean()).rsqrt()) @ vectors.T
    rows = inverse_root[side**2 // 2 :: side**2]
    variance = (rows @ covariance @ rows.T).diagonal().mean()
    return (rows / variance.sqrt()).unflatten(1, (-1, side, side)).float()


def whitened(images: Tensor, weight: Tensor) -> Tensor:
    """A border of zeros would be an edge, and edges are what the filter brings out."""
    return F.conv2d(F.pad(images, [weight.shape[-1] // 2] * 4, mode="replicate"), weight)
