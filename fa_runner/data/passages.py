"""Finding the passages of a running text that stand in another text too.

A text is given as the targets of its windows. Lengths are in characters, also under a tokenizer.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fa_runner.data.source import IGNORED

PASSAGE = 50  # characters; what is shorter is a phrase, which any two texts may share
_STRIDE = 16  # characters between the passages that a checkpoint keeps of a text
_TOKENS_AT_ONCE = 2**16
_BASE = 0x9E3779B97F4A7C15  # of a polynomial hash, modulo 2⁶⁴
_MOST_FILTER_BITS = 28


class Passages:
    """For each token, the passage that ends with it has a digest."""

    def __init__(self, names: Sequence[str]) -> None:
        """`names` has each token's text."""
        self._lengths = np.array([max(1, len(name)) for name in names])

    def repeated(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each part but the first, which targets lie in a passage that an earlier part has."""
        first, *later = parts
        own = [np.concatenate(list(self._digests(parts[name]))) for name in later]
        in_first = _among(np.concatenate(own), self._digests(parts[first]))
        ends = np.split(in_first, np.cumsum([len(digests) for digests in own])[:-1])
        return {
            name: self._covered(parts[name], ends[at] | _among(own[at], own[:at]), reach=0)
            for at, name in enumerate(later)
        }

    def sketch(self, targets: Tensor) -> Tensor:
        """The digests of some passages, among them one of each that is `_STRIDE` longer."""
        kept = []
        for tokens, digests in zip(_blocks(targets), self._digests(targets), strict=True):
            strides = self._lengths[tokens].cumsum() // _STRIDE
            is_kept = np.diff(strides, prepend=-1) > 0
            kept.append(digests[is_kept & (digests != 0)])
        return torch.from_numpy(np.concatenate(kept).view(np.int64))

    def sketched(self, targets: Tensor, sketches: Iterable[Tensor]) -> Tensor:
        """Which targets lie in a passage of a sketched text, or so near it that they may."""
        own = np.concatenate(list(self._digests(targets)))
        ends = _among(own, (sketch.numpy().view(np.uint64) for sketch in sketches))
        return self._covered(targets, ends, reach=_STRIDE)

    def characters(self, targets: Tensor) -> int:
        return sum(int(self._lengths[tokens].sum()) for tokens in _blocks(targets))

    def _digests(self, targets: Tensor) -> Iterator[np.ndarray]:
        """For each block of tokens. They are 0 at the beginning, where no passage ends."""
        most = max(_TOKENS_AT_ONCE, targets.shape[1]) + PASSAGE
        powers = np.full(most, _BASE, np.uint64).cumprod()
        inverses = np.full(most, pow(_BASE, -1, 2**64), np.uint64).cumprod()
        are_characters = self._lengths.max() == 1
        before = np.empty(0, np.int64)
        for block in _blocks(targets):
            tokens = np.concatenate([before, block])
            size = len(tokens)
            sums = np.zeros(size + 1, np.uint64)
            np.cumsum((tokens + 1).view(np.uint64) * powers[:size], out=sums[1:])
            if are_characters:
                starts = np.arange(1 - PASSAGE, size + 1 - PASSAGE)
            else:
                ends = self._lengths[tokens].cumsum()
                starts = np.searchsorted(ends - self._lengths[tokens], ends - PASSAGE, "right") - 1
            digests = (sums[1:] - sums.take(starts, mode="clip")) * inverses[:size]
            digests[starts < 0] = 0
            yield digests[len(before) :] * np.uint64(_BASE)
            before = tokens[-PASSAGE:]

    def _covered(self, targets: Tensor, is_end: np.ndarray, reach: int) -> Tensor:
        """The targets in the passages with these ends, and `reach` characters to either side."""
        counted = targets != IGNORED
        covered = torch.zeros_like(counted)
        if is_end.any():
            ends = self._lengths[targets[counted].numpy()].cumsum()
            first = np.searchsorted(ends, ends[is_end] - PASSAGE - reach, "right")
            behind = np.searchsorted(ends, ends[is_end] + reach, "right")
            changes = np.bincount(first, minlength=len(ends) + 1)
            changes -= np.bincount(behind, minlength=len(ends) + 1)
            covered[counted] = torch.from_numpy(changes.cumsum()[:-1] > 0)
        return covered


def _blocks(targets: Tensor) -> Iterator[np.ndarray]:
    for windows in targets.split(max(1, _TOKENS_AT_ONCE // targets.shape[1])):
        tokens = windows.numpy().ravel()
        yield tokens[tokens != IGNORED]


def _among(digests: np.ndarray, known: Iterable[np.ndarray]) -> np.ndarray:
    """As `numpy.isin`, which would sort all that is known. No 0 is found."""
    may_be_wanted = _filter(digests)
    likely = [np.zeros(1, np.uint64), *(block[may_be_wanted(block)] for block in known)]
    del may_be_wanted
    candidates = np.sort(np.concatenate(likely))
    found = _filter(candidates)(digests) & (digests != 0)
    places = np.searchsorted(candidates, digests[found])
    found[found] = candidates.take(places, mode="clip") == digests[found]
    return found


def _filter(digests: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A test that all these digests pass, and few others."""
    bits = min(len(digests).bit_length() + 4, _MOST_FILTER_BITS)
    table = np.zeros(2**bits, bool)
    shift = np.uint64(64 - bits)
    table[(digests >> shift).view(np.int64)] = True
    return lambda others: table.take((others >> shift).view(np.int64))
