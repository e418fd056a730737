"""Freeing a model as soon as its job is over."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collected_afterwards() -> Iterator[None]:
    """Hooks tie a model and its rule in a cycle, which only the collector frees.

    Freezing spares it a walk over all that torch has imported, which takes longer than a small job.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
