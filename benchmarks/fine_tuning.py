"""Steps of DistilBERT, against the loops that people write. It downloads the model."""

import itertools
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

from benchmarks.peers import stock_products
from benchmarks.timing import at_least, interleaved
from benchmarks.workloads import ENCODER, Bench, table_of_sentences

_BATCH_SIZE = 16
_EPSILON = 1e-3


def fine_tuning(bench: Bench) -> None:
    """Both sides get the same batches, each padded to its own longest sentence."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    data = table_of_sentences(bench.folder / "sentences.csv", 200, _length_as_in_sst2)
    for rule, plain_step, target in (("BP", _backprop, 2.2), ("MeZO", _mezo, 3)):
        loop = bench.loop(*data, f"mode={rule}", f"batch_size={_BATCH_SIZE}")
        batches = list(itertools.islice(loop.batches.of_epoch(0), 3))
        model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER)
        plain = stock_products()(plain_step(model))
        rivals = {"ours": _in_turn(loop.step, batches), "plain": _in_turn(plain, batches)}
        if rule == "MeZO":
            rivals["floor"] = _in_turn(_draws_and_passes(loop.parts.model), batches)
        ours, theirs, *floors = interleaved(rivals, rounds=4, calls=len(batches)).values()
        detail = f"{1e3 * ours:.0f} ms against {1e3 * theirs:.0f}"
        for floor in floors:
            detail += f"; its draws and passes alone take {1e3 * floor:.0f}"
        at_least(
            f"{rule}'s step on DistilBERT, against a plain loop", theirs / ours, target, detail
        )


def _length_as_in_sst2(generator: random.Random) -> int:
    return round(generator.triangular(2, 52, 14))


def _in_turn(step: Callable, batches: list) -> Callable[[], object]:
    each: Iterator = itertools.cycle(batches)
    return lambda: step(next(each))


def _loss_on(model: torch.nn.Module, batch) -> torch.Tensor:
    real = batch.inputs >= 0
    return model(batch.inputs * real, real.long(), labels=batch.targets).loss


def _backprop(model: torch.nn.Module) -> Callable:
    optimizer = torch.optim.Adam(model.train().parameters(), lr=5e-5)

    def step(batch) -> None:
        _loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _draws_and_passes(model: torch.nn.Module) -> Callable:
    """The floor of MeZO without a copy of z: three draws on all threads, and two passes."""
    threads = torch.get_num_threads()
    count = 3 * sum(weight.numel() for weight in model.parameters()) // threads

    def draw(seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        piece = torch.empty(2**16)
        for _ in range(count // len(piece)):
            piece.normal_(generator=generator)

    @torch.no_grad()
    def step(batch) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(draw, range(threads)))
        for _ in range(2):
            model(batch.inputs)

    return step


def _mezo(model: torch.nn.Module) -> Callable:
    """As its authors do, it draws z again for each of the four moves of the weights."""

    def move(seed: int, size: float) -> None:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.data = weight.data + size * torch.randn_like(weight)

    @torch.no_grad()
    def step(batch) -> None:
        seed = random.getrandbits(32)
        move(seed, _EPSILON)
        up = _loss_on(model.eval(), batch)
        move(seed, -2 * _EPSILON)
        down = _loss_on(model, batch)
        move(seed, _EPSILON)
        move(seed, -1e-6 * float(up - down) / (2 * _EPSILON))

    return step
