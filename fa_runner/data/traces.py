"""What a checkpoint keeps of the training samples, and finding those samples in other data.

A trace is a dict of plain values and tensors. It has a `kind`, and only like kinds can be compared.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fa_runner.data import outlines
from fa_runner.data.holdout import identifying
from fa_runner.data.passages import Passages
from fa_runner.data.source import IGNORED, Samples, Source, inputs_of

Trace = dict[str, Any]
UNKNOWN: Trace = {"kind": None}
TEXT = "a running text"
IMAGES = "images"
SEQUENCES = "sequences"
TABLE = "a table"
VECTORS = "vectors"
_NO_GROUP = 0


def kind_of(source: Source) -> str:
    if source.is_running_text:
        return TEXT
    if "columns" in (source.encoding or {}):
        return TABLE
    outline = source.train.outlines
    if outline.dtype == torch.int8:
        return IMAGES
    return SEQUENCES if outline.ndim == 2 else VECTORS


def trace_of(source: Source, rows: Tensor) -> Trace:
    """Of these rows of the training samples."""
    kind = kind_of(source)
    train = source.train
    if kind == TEXT:
        return {"kind": kind, "digests": Passages(source.classes or ()).sketch(train.targets)}
    groups = _group_digests(source, ["train"])
    outline = train.outlines[rows]
    if kind == SEQUENCES:
        outline = outlines.beginnings(outline, outlines.padding_of(train.outlines, IGNORED))[0]
    return {
        "kind": kind,
        "form": train.form,
        "width": _width(train),
        "digests": train.digests[rows],
        "outlines": None if kind == TABLE else outline,
        "originals": None if train.originals is None else train.originals[rows],
        "groups": None if groups is None else groups[rows].unique(),
    }


def seen_in(source: Source, splits: Sequence[str], traces: Sequence[Trace]) -> dict[str, Tensor]:
    """For each of these parts of the source: the samples in the traces, with their groups.

    For a running text it is the targets.
    """
    parts = {split: getattr(source, split) for split in splits}
    if source.is_running_text:
        passages = Passages(source.classes or ())
        sketches = [trace["digests"] for trace in traces]
        return {s: passages.sketched(parts[s].targets, sketches) for s in splits if s != "train"}
    seen = torch.stack([_copies(source, parts, trace) for trace in traces]).any(0)
    seen &= identifying(*inputs_of(parts))
    if (groups := _group_digests(source, splits)) is not None:
        named = [trace["groups"] for trace in traces if trace["groups"] is not None]
        seen |= torch.isin(groups, torch.cat([groups[seen], *named])) & (groups != _NO_GROUP)
    return dict(zip(parts, seen.split([len(part) for part in parts.values()]), strict=True))


def _copies(source: Source, parts: Mapping[str, Samples], trace: Trace) -> Tensor:
    def joined(name: str) -> Tensor:
        return torch.cat([getattr(part, name) for part in parts.values()])

    found = torch.isin(joined("digests"), trace["digests"])
    has_files = source.train.originals is not None
    if has_files and trace["originals"] is not None:
        found |= torch.isin(joined("originals"), trace["originals"])
    # A folder's form is that of the decoded images, and says nothing of the files' own size.
    may_differ = source.train.form != trace["form"] or (has_files and not source.is_built_in)
    if trace["kind"] == SEQUENCES:
        found |= _same_sequences(parts, trace)
    elif trace["kind"] == IMAGES and may_differ:
        found |= outlines.pictured_among(joined("outlines"), trace["outlines"])
    elif trace["kind"] == VECTORS and may_differ:
        found |= torch.isin(joined("outlines"), trace["outlines"])
    return found


def _same_sequences(parts: Mapping[str, Samples], trace: Trace) -> Tensor:
    """Whatever their padding. One that fills the shorter of the two widths may have been cut."""
    known = trace["outlines"]
    width = _width(parts["train"])
    each = [
        outlines.beginnings(part.outlines, outlines.padding_of(part.outlines, IGNORED))
        for part in parts.values()
    ]
    digests, lengths = (torch.cat(values) for values in zip(*each, strict=True))
    found = torch.isin(digests[:, 0], known[:, 0])
    column = min(digests.shape[1], known.shape[1]) - 1
    if width == trace["width"] or not column:
        return found
    beginning = digests[:, column]
    # A beginning that different samples share, such as a prompt, identifies none of them.
    one_of_each = np.unique(digests[:, 0].numpy(), return_index=True)[1]
    values, counts = beginning[one_of_each].unique(return_counts=True)
    is_own = torch.isin(beginning, values[counts == 1])
    may_be_cut = lengths >= min(width, trace["width"])
    return found | (torch.isin(beginning, known[:, column]) & is_own & may_be_cut)


def _width(samples: Samples) -> int:
    return samples.outlines[0].numel()


def _group_digests(source: Source, splits: Sequence[str]) -> Tensor | None:
    """One for each sample, from the name of its group."""
    if not source.groups:
        return None
    every = np.concatenate([source.groups[split] for split in splits])
    names, places = np.unique(every, return_inverse=True)
    return torch.tensor([_name_digest(name) for name in names.tolist()])[places]


def _name_digest(name: object) -> int:
    """The group 7 is the same as "7" and as 7.0."""
    text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    if not text:
        return _NO_GROUP
    content = text.removesuffix(".0").encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)
