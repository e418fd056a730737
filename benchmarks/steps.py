"""Single steps and epochs."""

import copy
import functools
import statistics

import torch
from torch import nn

from benchmarks import peers
from benchmarks.timing import at_least, at_most, interleaved, report
from benchmarks.workloads import Bench, first_batch, one_step, recorded_step, run_epoch
from fa_runner.training.setup.model import build_model

DEEP = ("dataset=mnist", "model.hidden=[1000,1000,1000,1000]", "batch_size=256")
CONV = "model.spec=CONV_64_3_1_1_CONV_256_3_1_1_FC_1000_FC_1000_FC_10"


def _against_biotorch(bench: Bench, name: str, target: float, calls: int, *overrides: str) -> None:
    loop = bench.loop("mode=DFA", *overrides)
    batch = first_batch(loop)
    plain = build_model(loop.settings, loop.parts.recipe)
    plain.to(batch.inputs.device)
    floor = peers.products_alone(plain, batch.inputs)
    theirs = peers.biotorch_step(_in_default_layout(plain), batch.inputs, batch.targets)
    rivals = {"ours": one_step(loop), "theirs": peers.stock_products()(theirs), "floor": floor}
    if torch.get_float32_matmul_precision() == "medium":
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
            m: one_step(bench.loop(f"mode={m}", *network)) for m in ("BP", "DFA", "DRTP", "FA")
        }
        seconds = interleaved(steps, rounds=21, calls=4)
        for mode, limit in (("DFA", 0.8), ("DRTP", 0.8), ("FA", 1.1)):
            detail = f"{1e3 * seconds[mode]:.1f} ms against {1e3 * seconds['BP']:.1f}"
            ratio = seconds[mode] / seconds["BP"]
            at_most(f"{mode} step over our BP step, {activation}", ratio, limit, detail)


def heads(bench: Bench) -> None:
    targets = {"local": 1.0, "NDFA": 1.2, "PEPITA": 1.5, "FDFA": 2.0, "predsim": None}
    network = (*DEEP, "model.activation=relu")
    steps = {m: one_step(bench.loop(f"mode={m}", *network)) for m in ("BP", *targets)}
    seconds = interleaved(steps, rounds=15, calls=4)
    for mode, limit in targets.items():
        what, ratio = f"{mode} step over our BP step", seconds[mode] / seconds["BP"]
        detail = f"{1e3 * seconds[mode]:.1f} ms against {1e3 * seconds['BP']:.1f}"
        at_most(what, ratio, limit, detail) if limit else report(
            what, f"{ratio:.2f}", "", None, detail
        )


def epochs(bench: Bench) -> None:
    shared = ("experiment=drtp_mnist", "mode=DRTP")
    compiling = ("compile=true", f"cuda_graphs={bench.device != 'cpu'}")
    loops = {
        "eager": bench.loop(*shared),
        "compiled": bench.loop(*shared, *compiling),
        **{mode: bench.loop(*shared, f"mode={mode}") for mode in ("BP", "shallow")},
    }
    features, device = loops["shallow"].progress.seconds, loops["BP"].parts.device
    compilation = interleaved({"": loops["compiled"].warm_up}, rounds=1, warm_up=0)[""]
    rivals = {name: functools.partial(run_epoch, loop) for name, loop in loops.items()}
    rivals["plain"] = peers.plain_loop(bench.folder, device)
    rivals["careful"] = peers.careful_drtp_loop(bench.folder, device)
    seconds = interleaved(rivals, rounds=3, warm_up=0)
    for ours, rival, target in (
        *(("eager", "plain", 5), ("compiled", "plain", 7)),
        *(("eager", "careful", 0.9), ("compiled", "careful", 1.5)),
    ):
        detail = f"{seconds[ours]:.2f} s against {seconds[rival]:.2f}"
        detail += f"; compiling takes {compilation:.0f} s" * (ours == "compiled")
        what = f"`drtp_mnist` epoch, {ours}, against the {rival} loop"
        at_least(what, seconds[rival] / seconds[ours], target, detail)

    plain = build_model(loops["BP"].settings, loops["BP"].parts.recipe).to(device)
    floor = peers.products_alone(plain, first_batch(loops["eager"]).inputs)
    parts = interleaved(
        {"floor": floor, "Adam": loops["eager"].parts.optimizer.step}, rounds=5, calls=100
    )
    detail = f"products {1000 * parts['floor']:.2f}, fused Adam {1000 * parts['Adam']:.2f}"
    report("That epoch's kernels alone", f"{1000 * sum(parts.values()):.2f} s", "", None, detail)
    shallow = seconds["shallow"] + features / 100
    detail = (
        f"{shallow:.2f} s against {seconds['BP']:.2f}; "
        f"the features take {features:.2f} s once in 100 epochs"
    )
    at_most("Shallow epoch over a BP epoch", shallow / seconds["BP"], 0.3, detail)


def conv(bench: Bench) -> None:
    """The step of `fa-run mode=DRTP dataset=cifar10`, against the machine's rate for products."""
    colour = ("dataset=npz", f"dataset.path={bench.folder / 'colour.npz'}", "model=cnn")
    shared = (*colour, "mode=DRTP", "batch_size=100", "epochs=1000", "alignment.every=0")
    loops = {name: bench.loop(*shared, f"compile={name}") for name in ("false", "true")}
    rivals = {name: recorded_step(loop) for name, loop in loops.items()}
    settings, parts = loops["false"].settings, loops["false"].parts
    flops = settings.batch_size * parts.cost.as_result()["flops"]
    square = torch.randn(2048, 2048, device=parts.device)
    rivals |= {"product": lambda: square @ square, "Adam": parts.optimizer.step}
    eager, compiled, product, adam = interleaved(rivals, rounds=21, calls=3).values()
    floor = product * flops / (2 * 2048**3)
    detail = f"{1e3 * eager:.1f} ms; products at that rate {1e3 * floor:.1f}, Adam {1e3 * adam:.1f}"
    what, share = "CIFAR-10 DRTP step's FLOP rate, over that of a 2048² product", floor / eager
    report(what, f"{share:.0%}", "≥ 60%", share >= 0.6, detail)
    at_least("That step compiled", eager / compiled, 1.1, f"{1e3 * compiled:.1f} ms")


def pcx(bench: Bench) -> None:
    """Our epoch also gathers and scales its batches, and scores the test set. pcx's does not."""
    shared = ("experiment=pc_mnist", "device=cpu")
    loops = {"by default": bench.loop(*shared), "compiled": bench.loop(*shared, "compile=true")}
    with peers.pcx_epochs("mnist") as theirs:
        rivals = {name: functools.partial(run_epoch, loop) for name, loop in loops.items()}
        seconds = interleaved(rivals | {"pcx": theirs}, rounds=7)
    for name, target in (("by default", 1.0), ("compiled", 1.4)):
        detail = f"{seconds[name]:.2f} s against {seconds['pcx']:.2f}"
        what = f"`pc_mnist` epoch, {name}, against pcx"
        at_least(what, seconds["pcx"] / seconds[name], target, detail)


def pcx_vgg(bench: Bench) -> None:
    """Four convolutions with pooling and GELU, at the settings of `pc_mnist`, on 384 images."""
    colour = ("dataset=npz", f"dataset.path={bench.folder / 'colour.npz'}", "subset=384")
    vgg = ("model=cnn", "model.channels=[32,64,128,128]", "model.hidden=[]", "model.norm=none")
    states = ("mode=PC", "mode.steps=8", "mode.rate=0.0105", "mode.momentum=0.65", "loss=mse")
    recipe = ("model.activation=gelu", "batch_size=128", "optimizer=adamw", "val_fraction=0")
    loop = bench.loop(*colour, *vgg, *states, *recipe, "device=cpu", "alignment.every=0")
    with peers.pcx_epochs("vgg") as theirs:
        rivals = {"ours": functools.partial(run_epoch, loop), "pcx": theirs}
        ours, peer = interleaved(rivals, rounds=5).values()
    detail = f"{ours:.2f} s against {peer:.2f}"
    at_least("A PC epoch on a small VGG net, against pcx", peer / ours, 2, detail)


def angles(bench: Bench) -> None:
    overrides = ("experiment=drtp_mnist", "mode=DRTP")
    loop, every = bench.loop(*overrides), bench.settings(*overrides).alignment.every
    seconds = interleaved(
        {"step": one_step(loop), "angles": loop.measures.angles}, rounds=5, calls=20
    )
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
        loop = bench.loop(*shared, f"preconditioner={preconditioner}")
        for _ in range(3):
            run_epoch(loop)
        spent[preconditioner].append(loop.progress.seconds / 3)

    spent: dict[str, list[float]] = {"none": [], "kfac": []}
    for _ in range(3):
        for name in spent:
            run(name)
    adam, ours = (statistics.median(times) for times in spent.values())
    at_most("K-FAC epoch over an Adam epoch", ours / adam, 2.5, f"{ours:.2f} s against {adam:.2f}")
