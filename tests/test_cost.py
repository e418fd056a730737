"""`cost`, against counts by hand and against torch's profiler."""

import copy
import dataclasses
import functools
import gc
import weakref

import pytest
import snntorch
import torch
from loops import loop_on
from nets import ALL_MODES, assert_same, in_zoo
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fa_runner
from fa_runner import models
from fa_runner.cost import count_pass

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:.* no tap of their own")


def counted(model, mode, x, y=None, **options):
    y = torch.arange(len(x)) % 4 if y is None else y
    rule = fa_runner.attach(model, mode, example=x[:3], **options)
    rule.set_epoch(0)
    rule.loss_scale = 1

    def pass_on(samples):
        return lambda: rule.backward(F.cross_entropy, x[:samples], y[:samples], range(samples))

    return vars(count_pass(rule, pass_on, len(x), len(x)))


def dense():
    """With the multiply-adds of its three layers, and the sizes of its taps."""
    layers = nn.Linear(30, 20), nn.Tanh(), nn.Linear(20, 10), nn.Tanh(), nn.Linear(10, 4)
    return nn.Sequential(*layers), torch.randn(7, 30), (600, 200, 40), (20, 10)


def conv():
    first, second = nn.Conv2d(2, 6, 3, padding=1), nn.Conv2d(6, 4, 3, 2, 1, groups=2)
    model = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Flatten(), nn.Linear(64, 4))
    return model, torch.randn(7, 2, 8, 8), (64 * 6 * 18, 16 * 4 * 27, 256), (384, 64)


@pytest.mark.parametrize("build", [dense, conv])
@pytest.mark.parametrize("mode", ["BP", "FA", "DFA", "DRTP", "local", "PC", "shallow"])
def test_the_cost_equals_a_count_by_hand(build, mode):
    model, x, (a, b, c), taps = build()
    both, projections = 2 * (a + b + c), 4 * sum(taps)  # the outputs, and the weights' gradients
    upper = sum(layer.weight.numel() for layer in model[1:] if hasattr(layer, "weight"))
    # In each of its 3 steps PC pulls back through the last block, and in 2 through the middle one.
    # Each of those moves the block's input, so it runs again.
    products, numbers, waits_for = {
        "BP": (both + b + c, 0, "backward"),
        "FA": (both + b + c, upper, "backward"),
        "DFA": (both + projections, projections, "output"),
        "DRTP": (both + projections, projections, "nothing"),
        "local": (both + 3 * projections, projections + 8, "nothing"),
        "PC": (both + 2 * (3 * c + 2 * b), 0, "backward"),
        "shallow": (a + b + 2 * c, 0, "output"),
    }[mode]
    cost = counted(model, mode, x, **({"steps": 3} if mode == "PC" else {}))
    assert cost["flops"] == 2 * products
    assert cost["rule_bytes"] == 4 * numbers
    assert cost["waits_for"] == waits_for


WAITS_FOR = {
    "nothing": "DRTP F3 local predsim AugLocal CwComp FF SoftHebb",
    "output": "DFA sDFA noisyDFA DKP NDFA FDFA PEPITA NP MeZO shallow",
    "backward": "BP FA uSF frSF brSF KP WM PC PCALM ePC EP DTP",
}


@pytest.mark.parametrize("mode", ALL_MODES)
def test_what_each_rule_waits_for_is_read_from_its_pass_which_changes_nothing(mode):
    parts = loop_on(CPU, f"mode={mode}", "model.hidden=[10,10]", "model.norm=batch").parts
    before = copy.deepcopy([parts.model.state_dict(), parts.rule.state_dict()])
    random_state = torch.get_rng_state()
    cost = dataclasses.replace(parts.cost).as_result()
    assert mode in WAITS_FOR[cost["waits_for"]].split()
    assert_same([parts.model.state_dict(), parts.rule.state_dict()], before, 0, equal_nan=True)
    assert torch.get_rng_state().equal(random_state)
    assert mode != "F3" or cost["rule_bytes"] == 4 * 10 * (20 + len(parts.splits.train))


def test_a_users_rule_is_counted_like_ours():
    class Squared(fa_runner.DirectRule):
        def source(self, error, batch):
            return error @ torch.ones(4, 4)

    model, x, _, _ = dense()
    cost, plain = (counted(copy.deepcopy(model), mode, x) for mode in (Squared, "DFA"))
    assert (cost["flops"], cost["waits_for"]) == (plain["flops"] + 2 * 16, "output")


def test_a_rule_that_asks_the_next_block_waits_for_later_layers():
    class Ahead(fa_runner.PassRule):
        needs_blocks = True

        def train(self, network, x, y):
            first, second, last = network.blocks
            above = second((activity := first(x)).detach())
            loss = network.loss(logits := last(above.detach()))
            signal = second.pull_back(activity.detach(), above.detach())
            network.backward(loss, {first.name: signal, second.name: above.detach()})
            return logits, loss

    model, x, _, _ = dense()
    assert counted(model, Ahead, x)["waits_for"] == "later layers"


def test_attention_and_recurrence_are_counted_though_their_kernels_are_fused():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 4)

        def forward(self, x):
            h = self.first(x)[:, None]
            return self.last(F.scaled_dot_product_attention(h, h, h).mean((1, 2)))

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.last = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 4)

        def forward(self, x):
            return self.last(self.lstm(x)[0][:, -1])

    x, last = torch.randn(7, 5, 6), 3 * 32
    assert counted(Attending(), "BP", x)["flops"] == 2 * (2 * 5 * 48 + 3 * 2 * 25 * 8 + last)
    assert counted(Recurrent(), "shallow", x)["flops"] == 2 * (5 * 32 * (6 + 8) + 2 * 32)


def profiled_peak(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


@pytest.mark.parametrize("mode", ["BP", "DFA", "local", "PC"])
def test_the_activations_agree_with_the_profiler(mode):
    model, x = models.resnet((3, 32, 32), 4, depth=20, width=4), torch.randn(13, 3, 32, 32)
    y, options = torch.arange(13) % 4, {"steps": 10} if mode == "PC" else {}
    cost = counted(copy.deepcopy(model), mode, x, y, **options)
    rule = fa_runner.attach(model, mode, example=x[:3], **options)
    profiled = profiled_peak(lambda: rule.backward(F.cross_entropy, x, y))
    assert 13 * cost["activation_bytes"] == pytest.approx(profiled, rel=0.1)


WIDE = "model.hidden=[500,500,500] batch_size=400"


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"mode={mode} {WIDE}" for mode in ("BP", "FA", "DFA", "local", "predsim")),
        *in_zoo(f"mode=AugLocal {WIDE}", f"mode=ePC {WIDE}", f"mode=PCALM mode.steps=3 {WIDE}"),
        f"mode=PC mode.steps=3 {WIDE}",
        f"mode=BP optimizer=sgd {WIDE}",
        "mode=BP model.hidden=[300,300] batch_size=64 preconditioner=kfac",
        "mode=MeZO model.hidden=[1030,1030,1030] batch_size=8",
    ],
)
def test_a_steps_bytes_agree_with_the_profiler(overrides, monkeypatch):
    """Only a part of the batch is counted, and the weights must not be multiplied with it."""
    monkeypatch.setattr("fa_runner.training.setup.step_cost._COUNTED_BYTES", 2**20)
    loop = loop_on(CPU, *overrides.split())
    parts = loop.parts
    counted_bytes = parts.cost.as_result()["step_bytes"]
    batch = loop.examples()[0]
    given = [batch.inputs, *parts.model.state_dict().values(), *parts.rule.state_dict().values()]
    # The first step makes the optimizer's state, and the second holds it throughout.
    profiled = profiled_peak(lambda: [loop.step(batch) for _ in range(2)])
    assert counted_bytes == pytest.approx(profiled + sum(t.nbytes for t in given), rel=0.1)


class Spiking(nn.Module):
    """At batch 8, each of its activations has the size of a weight."""

    def __init__(self, leak):
        super().__init__()
        self.leak = leak
        self.first = nn.Linear(8, 16)
        self.neurons = snntorch.Leaky(beta=0.9) if leak else nn.Tanh()
        self.last = nn.Linear(16, 4)

    def forward(self, x):
        membrane = torch.zeros(len(x), 16)
        total = 0
        for row in x.unbind(1):
            if self.leak:
                spikes, membrane = self.neurons(self.first(row), membrane)
            else:
                spikes = self.neurons(self.first(row))
            total = total + self.last(spikes)
        return total


def test_the_counting_does_not_keep_a_model_alive():
    model, x, _, _ = dense()
    model[0].register_forward_hook(lambda layer, _, y: setattr(layer, "latest", y.detach()))
    counted(model, "BP", x)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_spiking_nets_history_is_counted():
    cost = counted(Spiking(leak=True), "BP", torch.randn(8, 20, 8))
    assert cost["activation_bytes"] >= 20 * 16 * 4


@pytest.mark.parametrize(
    ("mode", "leak", "waits_for"),
    [
        ("DFA", True, "output, back through time"),
        ("local", True, "back through time"),
        ("BP", True, "backward"),
        ("DFA", False, "output"),
    ],
)
def test_a_signal_that_follows_the_membrane_back_in_time_is_told(mode, leak, waits_for):
    assert counted(Spiking(leak), mode, torch.randn(8, 5, 8))["waits_for"] == waits_for


@pytest.mark.parametrize(
    ("overrides", "waits_for"),
    [
        ("mode=DFA model=lstm", "output, back through time"),
        ("mode=DFA model=lstm mode.inner=BP", "output, back through time"),
        ("mode=local model=gru", "back through time"),
        ("mode=MeZO model=gru", "output"),
        ("mode=DFA model=transformer", "output"),
    ],
)
def test_a_signal_that_goes_back_through_a_recurrent_layer_is_told(overrides, waits_for):
    assert cost_under(*overrides.split())["waits_for"] == waits_for


def cost_under(*overrides):
    return loop_on(CPU, *overrides).parts.cost.as_result()


def test_by_default_the_rules_hold_no_more_than_they_have_to(monkeypatch):
    monkeypatch.setattr("fa_runner.hooks.families.tapped.LARGE_TAP", 0)  # the maps are tiny
    resnet = ("model=resnet56", "model.width=8", "batch_size=7")
    held = {m: cost_under(f"mode={m}", *resnet)["activation_bytes"] for m in ("BP", "DFA", "DRTP")}
    held["local"] = cost_under("mode=local", *resnet)["activation_bytes"]
    assert held["DRTP"] < held["BP"] / 5 > held["local"]
    assert held["DFA"] <= held["BP"] + 4 * 10  # its error, which it keeps to the end


@pytest.mark.parametrize("precision", ["fp32", *in_zoo("bf16")])
def test_auglocal_holds_one_part_and_its_head_and_waits_for_nothing(precision):
    resnet = ("model=resnet32", "model.width=8", "batch_size=7", f"precision={precision}")
    backprop = cost_under("mode=BP", *resnet)
    cost = cost_under("mode=AugLocal", "mode.parts=4", *resnet)
    assert cost["activation_bytes"] < 0.6 * backprop["activation_bytes"]
    assert cost["flops"] > backprop["flops"]
    assert cost["waits_for"] == "nothing"


@pytest.mark.parametrize("mode", ["DRTP", "local", "predsim", "CwComp", *in_zoo("AugLocal")])
def test_updating_in_the_forward_pass_changes_no_bit(fa_run, mode):
    command = (f"mode={mode}", "model=resnet20", "model.width=10", "model.depth=8", "subset=200")
    early, late = fa_run(*command), fa_run(*command, "mode.update_in_forward=false")
    assert_same(early.weights, late.weights, 0)
    assert early.result["angles"] == late.result["angles"]
    assert early.result["cost"]["activation_bytes"] < late.result["cost"]["activation_bytes"]


@pytest.mark.parametrize(
    ("mode", "model", "saves"),
    [
        ("predsim", "model.hidden=[64]", False),
        ("DRTP", "model.hidden=[100,100]", False),
        ("local", "model.hidden=[500,500] batch_size=4", False),
        ("CwComp", "model.width=64 model.depth=8", True),
        ("DRTP", "model=cnn", True),
        ("local", "model=vit model.width=16", True),
    ],
)
def test_auto_updates_in_the_forward_pass_only_where_that_holds_less(mode, model, saves):
    command = (f"mode={mode}", *model.split())
    parts = loop_on(CPU, *command).parts
    auto = parts.cost.as_result()
    late = cost_under(*command, "mode.update_in_forward=false")
    assert parts.rule.loop.updates_in_forward == saves
    assert auto["step_bytes"] < late["step_bytes"] if saves else auto == late
    assert auto["activation_bytes"] <= late["activation_bytes"]


def test_checkpointed_backprop_holds_what_a_checkpoint_round_each_block_does():
    resnet = ("mode=BP", "model=resnet20", "model.width=4", "batch_size=7")
    parts = loop_on(CPU, *resnet).parts
    for name, block in parts.model.named_children():
        if name.startswith("block"):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    by_hand = dataclasses.replace(parts.cost).as_result()  # which counts anew
    plain = cost_under(*resnet)
    own = cost_under(*resnet, "mode.checkpoint=true")
    assert own["activation_bytes"] <= by_hand["activation_bytes"] < 0.6 * plain["activation_bytes"]
    assert own["flops"] == pytest.approx(4 / 3 * plain["flops"], rel=0.02)


def test_a_signal_that_is_computed_late_is_the_same(monkeypatch):
    found, x, y = [], torch.randn(5, 3, 8, 8), torch.arange(5) % 4
    for least in (0, 2**40):
        monkeypatch.setattr("fa_runner.hooks.families.tapped.LARGE_TAP", least)
        torch.manual_seed(0)
        model = models.resnet((3, 8, 8), 4, depth=8, width=4)
        rule = fa_runner.attach(model, "noisyDFA", example=x)
        kfac = fa_runner.KFAC(rule)
        rule.backward(F.cross_entropy, x, y)
        kfac.step()
        found.append([parameter.grad for parameter in model.parameters()])
    assert_same(*found, 0)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = models.mlp((1, 8, 8), 10, width=64, depth=8)

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False)


DEEP = "model.width=64 model.depth=8"


@pytest.mark.parametrize(
    "obstacle",
    [
        f"{DEEP} preconditioner=kfac",
        f"{DEEP} loss={{_target_:torch.nn.CrossEntropyLoss}}",
        f"model=custom model._target_={__name__}.Checkpointed",
    ],
)
def test_where_it_cannot_serve_the_updates_stay_in_the_backward_pass(obstacle):
    assert loop_on(CPU, "mode=DRTP", *obstacle.split()).parts.rule.traits.suits_wrappers
    assert not loop_on(CPU, "mode=DRTP", *DEEP.split()).parts.rule.traits.suits_wrappers


def test_a_model_that_fits_only_under_its_rule_trains_with_fewer_samples_for_its_angles(fa_run):
    command = ("model=resnet56", "model.width=4", "batch_size=600", "limits.memory_mb=22")
    assert "the activations of batch_size samples" in fa_run.error("mode=BP", *command)
    result = fa_run("mode=DRTP", *command).result
    assert (
        "Angles on 600 samples would need more memory than a step, so they are of"
        in (result["warnings"][0])
    )
    assert result["angles"]["conv"]["gradient"] > 0
