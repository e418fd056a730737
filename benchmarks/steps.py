"""Single steps and epochs."""

import copy
import functools
import statistics
from collections.abc import Callable

import torch
from torch import nn

from benchmarks import peers
from benchmarks.timing import at_least, at_most, interleaved
from benchmarks.workloads import Bench, run_epoch
from fa_runner.training.assembly import build_model
from fa_runner.training.step import Learner, Tally

DEEP = ("dataset=mnist", "model.hidden=[1000,1000,1000,1000]", "batch_size=256")
CONV = "model.spec=CONV_64_3_1_1_CONV_256_3_1_1_FC_1000_FC_1000_FC_10"


def _step(learner: Learner) -> Callable[[], None]:
    batch, tally = next(learner.batches(0)), Tally(learner.parts.device)
    return lambda: learner.step(batch, 1e-4, tally)


def _against_biotorch(bench: Bench, name: str, target: float, calls: int, *overrides: str) -> None:
    learner = bench.learner("mode=DFA", *overrides)
    batch = next(learner.batches(0))
    plain = build_model(bench.config(*overrides), tuple(batch.inputs.shape[1:]), 10)
    plain.to(batch.inputs.device)
    floor = peers.products_alone(plain, batch.inputs)
    theirs = peers.biotorch_step(_in_default_layout(plain), batch.inputs, batch.targets)
    rivals = {"ours": _step(learner), "theirs": peers.stock_products()(theirs), "floor": floor}
    if torch.backends.mkldnn.matmul.fp32_precision == "bf16":
        rivals["helped"] = theirs
    ms = {k: 1e3 * v for k, v in interleaved(rivals, rounds=15, calls=calls).items()}
    detail = f"{ms['ours']:.1f} ms against {ms['theirs']:.1f}; floor {ms['floor']:.1f}"
    if "helped" in ms:
        detail += f"; {ms['helped'] / ms['ours']:.2f}× if BioTorch gets our oneDNN setting"
    at_least(f"DFA step against BioTorch's, {name}", ms["theirs"] / ms["ours"], target, detail)


def _in_default_layout(network: nn.Sequential) -> nn.Sequential:
    return copy.deepcopy(network).to(memory_format=torch.contiguous_format)


def biotorch(bench: Bench) -> None:
    _against_biotorch(bench, "784-4×1000-10", 1.6, 5, *DEEP)
    colour = ("dataset=npz", f"dataset.path={bench.folder / 'colour.npz'}", "batch_size=100")
    _against_biotorch(bench, "CIFAR-10 conv net", 1.8, 1, *colour, "model=topology", CONV)


def rules(bench: Bench) -> None:
    for activation in ("relu", "tanh"):
        network = (*DEEP, f"model.activation={activation}")
        steps = {
            m: _step(bench.learner(f"mode={m}", *network)) for m in ("BP", "DFA", "DRTP", "FA")
        }
        seconds = interleaved(steps, rounds=21, calls=4)
        for mode, limit in (("DFA", 0.8), ("DRTP", 0.8), ("FA", 1.1)):
            detail = f"{1e3 * seconds[mode]:.1f} ms against {1e3 * seconds['BP']:.1f}"
            ratio = seconds[mode] / seconds["BP"]
            at_most(f"{mode} step over our BP step, {activation}", ratio, limit, detail)


def epochs(bench: Bench) -> None:
    trainers = {
        m: bench.trainer("experiment=drtp_mnist", f"mode={m}") for m in ("DRTP", "BP", "shallow")
    }
    features = trainers["shallow"].progress.seconds
    rivals = {mode: functools.partial(run_epoch, trainer) for mode, trainer in trainers.items()}
    learner = bench.learner("experiment=drtp_mnist", "mode=DRTP")
    rivals["plain"] = peers.plain_loop(bench.folder, learner.parts.device)
    seconds = interleaved(rivals, rounds=3, warm_up=0)
    floor = peers.products_alone(
        build_model(bench.config("experiment=drtp_mnist"), (1, 28, 28), 10).to(
            learner.parts.device
        ),
        next(learner.batches(0)).inputs,
    )
    parts = interleaved(
        {"floor": floor, "optimizer": _optimizer_step(learner)}, rounds=5, calls=100
    )
    detail = (
        f"{seconds['DRTP']:.2f} s against {seconds['plain']:.2f}; products alone "
        f"{1000 * parts['floor']:.2f}, Adam alone {1000 * parts['optimizer']:.2f}"
    )
    at_least(
        "`drtp_mnist` epoch against the plain loop", seconds["plain"] / seconds["DRTP"], 6, detail
    )
    shallow = seconds["shallow"] + features / 100
    detail = (
        f"{shallow:.2f} s against {seconds['BP']:.2f}; "
        f"the features take {features:.2f} s once in 100 epochs"
    )
    at_most("Shallow epoch over a BP epoch", shallow / seconds["BP"], 0.3, detail)


def _optimizer_step(learner: Learner) -> Callable[[], object]:
    _step(learner)()
    return learner.parts.optimizer.step


def angles(bench: Bench) -> None:
    overrides = ("experiment=drtp_mnist", "mode=DRTP")
    learner, every = bench.learner(*overrides), bench.config(*overrides)["alignment"]["every"]
    seconds = interleaved({"step": _step(learner), "angles": learner.angles}, rounds=5, calls=20)
    detail = (
        f"{1e3 * seconds['angles']:.1f} ms once in {every} steps of {1e3 * seconds['step']:.2f} ms"
    )
    at_most(
        "Cost of the angles", 100 * seconds["angles"] / (every * seconds["step"]), 5, detail, "%"
    )


def kfac(bench: Bench) -> None:
    """Whole runs of three epochs, so that the costly warm start counts."""
    shared = ("experiment=kfac_mnist", "mode=DFA", "epochs=3")

    def run(preconditioner: str) -> None:
        trainer = bench.trainer(*shared, f"preconditioner={preconditioner}")
        for _ in range(3):
            run_epoch(trainer)
        spent[preconditioner].append(trainer.progress.seconds / 3)

    spent: dict[str, list[float]] = {"none": [], "kfac": []}
    for _ in range(3):
        for name in spent:
            run(name)
    adam, ours = (statistics.median(times) for times in spent.values())
    at_most("K-FAC epoch over an Adam epoch", ours / adam, 2.5, f"{ours:.2f} s against {adam:.2f}")
