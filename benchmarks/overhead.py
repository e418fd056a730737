"""What the hooks and the runner add to a rule's arithmetic."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fa_runner
from benchmarks import by_hand
from benchmarks.peers import stock_products
from benchmarks.timing import at_most, interleaved, report
from benchmarks.workloads import Bench, first_batch, one_step, run_epoch
from fa_runner.files import choices_of
from fa_runner.training.loop import Loop
from fa_runner.training.setup.model import build_model

TINY_MLP = ("model.hidden=[32,32,32,32,32,32,32,32]", "model.activation=tanh", "batch_size=16")


@stock_products()
def attached(bench: Bench) -> None:
    """`rule.backward` on 8 tanh layers of 32 at batch 16, with one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    x = torch.randn(16, 32)
    y = torch.randint(10, (16,))
    for rule, limit in (("DFA", 1.2), ("DRTP", 1.3), ("local", 1.4)):
        rivals = {"ours": _attached_pass(rule, _tiny_mlp(), x, y)}
        rivals["by hand"] = _pass_by_hand(rule, _tiny_mlp(), x, y)
        rivals["floor"] = _pass_by_hand(rule, _with_empty_hooks(_tiny_mlp()), x, y)
        ours, theirs, floor = interleaved(rivals, rounds=31, calls=100).values()
        detail = f"{1e6 * ours:.0f} µs against {1e6 * theirs:.0f}; "
        detail += f"{floor / theirs:.2f} with hooks that do nothing"
        at_most(f"{rule}: `rule.backward` over a hand-written pass", ours / theirs, limit, detail)
    torch.set_num_threads(threads)


def resnet_epochs(bench: Bench) -> None:
    shared = (*_networks(bench)["ResNet-32"], "batch_size=64", "epochs=1000", "alignment.every=0")
    loops = {rule: bench.loop(f"mode={rule}", *shared) for rule in ("BP", "DRTP", "local")}
    epochs = {rule: functools.partial(run_epoch, loop) for rule, loop in loops.items()}
    seconds = interleaved(epochs, rounds=7)
    x, y, *_ = first_batch(loops["BP"])
    plain = functools.partial(build_model, loops["BP"].settings, loops["BP"].parts.recipe)
    floors = interleaved({rule: _pass_by_hand(rule, plain(), x, y) for rule in loops}, rounds=21)
    flops = {rule: loop.parts.cost.counted.flops for rule, loop in loops.items()}
    for rule, limit in (("DRTP", 0.9), ("local", 0.95)):
        detail = f"{seconds[rule]:.2f} s against {seconds['BP']:.2f}"
        detail += f", with {flops[rule] / flops['BP']:.2f} of the FLOPs"
        detail += f"; {floors[rule] / floors['BP']:.2f} for hand-written passes"
        at_most(f"{rule}'s ResNet-32 epoch over BP's", seconds[rule] / seconds["BP"], limit, detail)


def every_rule(bench: Bench) -> None:
    """Each rule's pass, through `attach` and as `fa-run` makes it, over hand-written ones."""
    for name, network in _networks(bench).items():
        for rule in sorted(choices_of("mode") - {"untrained"}, key=str.lower):
            try:
                _report_rule(f"{rule} on {name}", bench.loop(f"mode={rule}", *network))
            except fa_runner.SetupError:
                report(f"{rule} on {name}", "refused", "", None)


def _report_rule(subject: str, loop: Loop) -> None:
    rule = loop.settings.mode.name
    x, y = loop.parts.splits.train.head(loop.settings.batch_size)
    plain = functools.partial(build_model, loop.settings, loop.parts.recipe)
    step = first_batch(loop)
    rivals = {
        "BP": _pass_by_hand("BP", plain(), x, y),
        "fa-run": lambda: loop.step.gradients(step),
        "attach": _attached_pass(rule, plain(), x, y),
    }
    if by_hand.serves(rule, by_hand.Chain(plain(), x, y)):
        rivals["by hand"] = _pass_by_hand(rule, plain(), x, y)
    once = interleaved({"": one_step(loop)}, rounds=1, warm_up=0)[""]
    seconds = interleaved(rivals, rounds=3, calls=max(1, round(0.03 / once)))
    backprop = seconds.pop("BP")
    ratios = {way: spent / backprop for way, spent in seconds.items()}
    detail = "; ".join(f"{way} {ratio:.2f}" for way, ratio in list(ratios.items())[1:])
    if "by hand" in seconds:
        for way in ("fa-run", "attach"):
            detail += f"; {way} over by hand {seconds[way] / seconds['by hand']:.2f}"
    detail += f"; {loop.parts.cost.counted.flops / 1e6:.3g} MFLOP"
    report(f"{subject}, over plain backprop", f"{ratios['fa-run']:.2f}", "", None, detail)


def _networks(bench: Bench) -> dict[str, tuple[str, ...]]:
    text = bench.folder / "characters.txt"
    text.write_bytes(np.random.default_rng(0).integers(33, 97, 50_000, dtype=np.uint8).tobytes())
    colour = ("dataset=npz", f"dataset.path={bench.folder / 'colour.npz'}")
    characters = ("dataset=text", f"dataset.path={text}", "dataset.context=64")
    return {
        "a tiny MLP": TINY_MLP,
        "ResNet-32": (*colour, "model=resnet32", "batch_size=16"),
        "a transformer": (*characters, "model=transformer", "model.depth=4", "batch_size=16"),
    }


def _tiny_mlp() -> nn.Sequential:
    hidden = [module for _ in range(8) for module in (nn.Linear(32, 32), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(32, 10))


def _with_empty_hooks(model: nn.Sequential) -> nn.Sequential:
    """The least that any rule needs: at each activation, and at each layer and its weight."""
    for module in model:
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda *_: None)
            module.weight.register_hook(lambda _: None)
        else:
            module.register_forward_hook(lambda *_: None)
    return model


def _attached_pass(name: str, model: nn.Module, x: Tensor, y: Tensor) -> Callable[[], None]:
    with warnings.catch_warnings(action="ignore"):  # that the inner rule is FA
        rule = fa_runner.attach(model, name, example=x[:3])
    rule.set_epoch(0)
    indices = torch.arange(len(y)) if name == "F3" else None

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    train = functools.partial(rule.backward, loss, x, y, indices)
    return _from_no_gradients(train, [*model.parameters(), *rule.parameters()])


def _pass_by_hand(rule: str, model: nn.Module, x: Tensor, y: Tensor) -> Callable[[], None]:
    train, own, _ = by_hand.pass_by_hand(rule, by_hand.Chain(model, x, y))
    return _from_no_gradients(train, [*model.parameters(), *own])


def _from_no_gradients(train: Callable[[], object], weights: list[nn.Parameter]) -> Callable:
    def step() -> None:
        for weight in weights:
            weight.grad = None
        train()

    return step
