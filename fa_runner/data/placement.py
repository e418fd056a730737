"""Which data set is on the device. A sweep caches several, and a GPU has room for one."""

import weakref

import torch

from fa_runner.data.samples import InMemory, Samples, Source

Parts = dict[str, Samples]  # by the field of the source
_placed: "weakref.WeakKeyDictionary[Source, tuple[torch.device, Parts]]"
_placed = weakref.WeakKeyDictionary()


def held_bytes(source: Source) -> int:
    parts = (source.train, source.val, source.test)
    return sum(p.inputs.nbytes + p.targets.nbytes for p in parts if isinstance(p, InMemory))


def placed(source: Source, device: torch.device) -> Parts:
    """Samples that would take half of a GPU's free memory stay on the host."""
    if source not in _placed or _placed[source][0] != device:
        _placed.clear()
        whole = 2 * held_bytes(source) < _free_bytes(device)
        parts = {name: getattr(source, name) for name in ("train", "val", "test", "steady")}
        _placed[source] = device, {k: _place(v, device, whole) for k, v in parts.items() if v}
    return _placed[source][1]


def _place(samples: Samples, device: torch.device, whole: bool) -> Samples:
    if isinstance(samples, InMemory) and not whole:
        return InMemory(samples.inputs, samples.targets, sent_to=device)
    return samples.to(device)


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
