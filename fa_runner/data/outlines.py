"""What stays of a sample when it is resized, padded, cut short or stored in another type."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SIDE = 8  # of a thumbnail
_NUMBERS_AT_ONCE = 2**20
_NEIGHBOURS = 16
# An image is a copy of the nearest if that is near, and much nearer than the next.
_NEAR = 0.25
_NEARER = 0.55
# If this share of the images are copies, they show how far resizing moves one. Two images that are
# each other's nearest, and at most so many times as far apart, are then copies too.
_MANY = 0.05
_FURTHER = 2
_ALIKE = 0.05  # two images that are this near each other count as one


def outlines_of(inputs: Tensor) -> Tensor:
    """A thumbnail of each image, a code for each step of a sequence, or one for each vector."""
    if inputs.ndim == 2 and inputs.dtype in (torch.int32, torch.int64):
        return inputs.long()
    inputs = inputs.flatten(1) if inputs.ndim > 4 else inputs
    outline = _thumbnails if inputs.ndim == 4 else _codes
    together = max(1, _NUMBERS_AT_ONCE // inputs[0].numel())
    return torch.cat([outline(some) for some in inputs.split(together)])


def _thumbnails(images: Tensor) -> Tensor:
    """Rows of bytes, in which brightness and contrast do not show."""
    grey = images.float() @ torch.ones(images.shape[3])
    small = F.interpolate(grey[:, None], (_SIDE, _SIDE), mode="bilinear", antialias=True).flatten(1)
    small = F.normalize(small - small.mean(1, keepdim=True), p=torch.inf)
    return (127 * small).round().to(torch.int8)


def _codes(numbers: Tensor) -> Tensor:
    bits = (numbers.float() + 0).contiguous().view(torch.int32).long()  # the sum has no −0
    return _terms(bits).sum(-1)


def _terms(values: Tensor) -> Tensor:
    """Their sums along the last axis are digests. Each depends on a value and on its place."""
    mixed = values + (torch.arange(1, values.shape[-1] + 1) << 32)
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        mixed = mixed * factor
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
    return mixed


def pictured_among(thumbnails: Tensor, known: Tensor) -> Tensor:
    """Which images are copies of known ones, at whatever size."""
    others = F.normalize(known.float())
    rows = []
    best_similarity = torch.full((len(others),), -1.0)
    for some in thumbnails.split(max(1, 16 * _NUMBERS_AT_ONCE // len(others))):
        similarities = F.normalize(some.float()) @ others.T
        best_similarity = torch.maximum(best_similarity, similarities.amax(0))
        top = similarities.topk(min(_NEIGHBOURS, len(others)))
        is_clear = _has_clear_nearest(top.values, others[top.indices])
        rows.append((is_clear, top.values[:, 0], top.indices[:, 0]))
    found, similarity, nearest = (torch.cat(values) for values in zip(*rows, strict=True))
    if found.sum() < _MANY * min(len(thumbnails), len(known)):
        return found
    distances = _distance(similarity)
    is_as_near = distances <= _FURTHER * distances[found].median()
    return found | (is_as_near & (similarity == best_similarity[nearest]))


def _has_clear_nearest(similarities: Tensor, neighbours: Tensor) -> Tensor:
    distances = _distance(similarities)
    is_same = (neighbours - neighbours[:, :1]).norm(dim=2) <= _ALIKE
    following = distances.masked_fill(is_same, 2).amin(1)
    # Where all the neighbours are alike, a thumbnail does not tell images apart.
    tells_apart = is_same.sum(1) < _NEIGHBOURS
    return (distances[:, 0] < (_NEARER * following).clamp(max=_NEAR)) & tells_apart


def _distance(similarity: Tensor) -> Tensor:
    return (2 - 2 * similarity).clamp(min=0).sqrt()


def padding_of(steps: Tensor, marked: int) -> int:
    """The token or step that fills up the rows: `marked`, or one that stands only at their ends."""
    if (steps == marked).any() or steps.shape[1] < 3:
        return marked
    doubled = [steps[steps[:, end] == steps[:, by], end] for end, by in ((0, 1), (-1, -2))]
    ends = torch.cat(doubled)
    padding = int(ends.mode().values) if len(ends) else 0
    is_real = steps != padding
    stretches = is_real[:, 0] + (is_real[:, 1:] & ~is_real[:, :-1]).sum(1)
    return padding if (stretches <= 1).all() else marked


def beginnings(steps: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """Digests of each row without its padding, and its length.

    The first column is for the whole row, and the others for its first 2, 4, 8 … steps.
    """
    width = steps.shape[1]
    lasts = [width - 1, *(2**power - 1 for power in range(1, (width - 1).bit_length()))]
    digests = []
    lengths = []
    for some in steps.split(max(1, _NUMBERS_AT_ONCE // width)):
        is_padding, order = (some == padding).sort(dim=1, stable=True)
        terms = _terms(some.gather(1, order)).masked_fill(is_padding, 0)
        digests.append(terms.cumsum(1)[:, lasts])
        lengths.append((~is_padding).sum(1))
    return torch.cat(digests), torch.cat(lengths)
