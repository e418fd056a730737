"""Independent random streams from one seed.

A stream is named by its purpose and position, such as ("order", epoch). Nothing has to be saved
to resume one, and drawing from one never moves another.
"""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fa_runner.torch_compat import unrecorded


def derive_seed(seed: int, *name: object) -> int:
    digest = hashlib.blake2b(repr((int(seed), *name)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def stream(seed: int, *name: object, device: torch.device | None = None) -> torch.Generator:
    # The meta device has no generator of its own, and accepts the CPU's.
    where = "cpu" if device is None or device.type == "meta" else device
    return torch.Generator(where).manual_seed(derive_seed(seed, *name))


def seed_global_streams(seed: int, *name: object, host_only: bool = False) -> None:
    """For code that takes no generator: weight initialisers, dropout, a user's data set."""
    derived = derive_seed(seed, *name)
    if torch.accelerator.is_available() and not host_only:
        torch.manual_seed(derived)
    else:  # that call would format a traceback for each kind of absent device, in every epoch
        torch.default_generator.manual_seed(derived)
    random.seed(derived)
    np.random.seed(derived % 2**32)


@contextmanager
def separate_streams(device: torch.device, seed: int, *name: object) -> Iterator[None]:
    """Code inside finds the global streams of the host and this device newly seeded.

    Afterwards they are as they were.
    """
    with global_streams_restored(device):
        seed_streams_of(device, seed, *name)
        yield


def seed_streams_of(device: torch.device, seed: int, *name: object) -> None:
    """The global streams of the host and of this one device."""
    derived = derive_seed(seed, *name)
    for generator in torch_generators(device):
        generator.manual_seed(derived)
    random.seed(derived)
    np.random.seed(derived % 2**32)


@contextmanager
def as_global(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """What is drawn inside from the device's global generator comes from this one."""
    shared = global_generator(device)
    before = shared.get_state()
    shared.set_state(generator.get_state())
    try:
        yield
        generator.set_state(shared.get_state())
    finally:
        shared.set_state(before)


def position_of_global_stream() -> int:
    """A seed that changes whenever PyTorch's stream on the host has moved."""
    return derive_seed(0, hashlib.blake2b(position(torch.default_generator)).digest())


def position(generator: torch.Generator) -> bytes:
    """Equal for two generators that would draw the same."""
    with unrecorded():
        return generator.get_state().numpy().tobytes()


def global_positions(device: torch.device) -> list[Any]:
    """Equal for as long as nothing draws from a global stream."""
    _, keys, *rest = np.random.get_state()
    own = [position(generator) for generator in torch_generators(device)]
    return [*own, random.getstate(), np.asarray(keys).tobytes(), rest]


def global_generator(device: torch.device) -> torch.Generator:
    """The one that dropout draws from."""
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[device.index]


def torch_generators(device: torch.device) -> set[torch.Generator]:
    return {torch.default_generator, global_generator(device)}


def global_states(device: torch.device) -> dict[str, Any]:
    """Where the global streams stand, in types that a checkpoint may hold."""
    name, keys, *rest = np.random.get_state()
    states = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    states["numpy"] = (name, np.asarray(keys).tolist(), *rest)
    return states | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_global_states(states: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


@contextmanager
def global_streams_restored(device: torch.device) -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    accelerated = device.type not in ("cpu", "meta")
    try:
        with torch.random.fork_rng(
            devices=[device] if accelerated else [],
            device_type=device.type if accelerated else "cuda",
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
