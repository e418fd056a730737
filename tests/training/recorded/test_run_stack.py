"""Runs that are stacked or compiled end as they do alone, up to rounding."""

import contextlib
import functools
import io
import random

import numpy as np
import pytest
import torch
from loops import loop_of, loop_on, settings_for
from nets import ALL_MODES, ONE_OF_EACH, THE_OTHERS, assert_same, in_zoo
from torch import nn

from fa_runner.config.settings import checked
from fa_runner.store.format import flatten
from fa_runner.training.recorded.check import Unrecordable
from fa_runner.training.recorded.graph import _draws_inside
from fa_runner.training.recorded.step import replay_pays
from fa_runner.training.stack import RunStack

CPU = torch.device("cpu")
# Adam would turn the rounding error of a bias before a batch norm into whole steps.
SHARED = ("epochs=2", "batch_size=18", "alignment.every=0", "optimizer=sgd")
MLP = "model.hidden=[8,8]"
CNN = "model=cnn model.channels=[3,4] model.hidden=[8] model.activation=tanh dataset.crop=1"
MEMBERS = ((0, 0.02), (1, 0.02), (1, 0.005))  # seed and rate
# MeZO and NP divide rounding errors by the size of their perturbation.
OWN = {"MeZO": "mode.epsilon=0.05", "NP": "mode.epsilon=0.05", "CwComp": "dataset.path=three.npz"}
# So does EP, whose own nudge is very small on a conv net.
OWN_ON_CNN = OWN | {"EP": "mode.nudge=0.02"}


@pytest.fixture(scope="module", autouse=True)
def pictures(tmp_path_factory):
    """Few and random, so that no rounding tips a tie in max-pooling. 36 of them are trained on."""
    path, x = (
        tmp_path_factory.mktemp("stack") / "data.npz",
        np.random.default_rng(1).random((50, 8, 8)),
    )
    np.savez(path, x=x, y=np.arange(50) % 10)
    np.savez(path.with_name("three.npz"), x=x, y=np.arange(50) % 3)  # CwComp needs a unit a class
    np.savez(path.with_name("amounts.npz"), x=x, y=x[:, 0, :2])
    with contextlib.chdir(path.parent):
        yield


@functools.cache
def config_of(choice):
    return settings_for(*SHARED, "dataset=npz", "dataset.path=data.npz", *choice.split()).plain


def loops_for(choice, members=MEMBERS):
    plain = config_of(choice)
    return [loop_of(checked(plain | {"seed": seed, "lr": lr}), CPU) for seed, lr in members]


def finished(loop):
    while not loop.finished:
        loop.advance()
    return loop


def outcome(loop, state=None):
    state = state or loop.state_dict()
    losses = {key: value for key, value in loop.progress.best.items() if key.endswith("/loss")}
    return losses, state["model"], state["rule"], state["optimizer"]["state"]


def assert_as_alone(loops, choice, members=MEMBERS):
    for loop, alone in zip(loops, loops_for(choice, members), strict=True):
        ours, theirs = outcome(loop), outcome(finished(alone))
        assert_same(ours[:-1], theirs[:-1], 2e-5)
        # Momentum sums gradients to over 20, where some CPUs' float32 rounding comes to 5e-5.
        assert_same(ours[-1], theirs[-1], 1e-4)


def stacked(loops):
    while not loops[0].finished:
        stack = RunStack(loops)
        stack.advance()
        while not (loops[0].finished or loops[0].changes_step):
            stack.advance()
        stack.dissolve()
    return loops


@pytest.mark.parametrize(
    "choice",
    [
        *(f"mode={m} {MLP} {OWN.get(m, '')}" for m in ONE_OF_EACH),
        *in_zoo(*(f"mode={m} {MLP} {OWN.get(m, '')}" for m in THE_OTHERS)),
        *(f"mode={m} {MLP} model.dropout=0.3" for m in ("DTP", "PEPITA", "AugLocal")),
        f"mode=DRTP {CNN}",
        *in_zoo(*(f"mode={m} {CNN} {OWN_ON_CNN.get(m, '')}" for m in ALL_MODES if m != "DRTP")),
        *in_zoo(*(f"mode={m} {MLP} model.dropout=0.3" for m in ("PC", "EP", "FF"))),
        f"{CNN} optimizer=muon model.norm=none mode=BP",
        f"{MLP} optimizer=adam +optimizer.amsgrad=true",
        f"{MLP} optimizer=adam model.dropout=0.3 loss=bce",
        f"{MLP} optimizer=adamw mode=KP clip_norm=0.1 lr_scale={{fc1:0.5}}",
        f"{MLP} optimizer=rmsprop dataset.path=amounts.npz",
    ],
)
def test_each_member_ends_as_it_does_alone(choice):
    assert_as_alone(stacked(loops_for(choice)), choice)


@pytest.mark.parametrize(
    "choice",
    [
        f"{MLP} mode=DRTP model.dropout=0.3",
        f"{MLP} mode=shallow",
        *in_zoo(f"{CNN} mode=uSF", f"{MLP} mode=local model.norm=batch", f"{MLP} mode=PC"),
    ],
)
def test_scores_and_angles_are_batched_and_equal_those_of_single_runs(choice, monkeypatch):
    choice += " alignment.every=1"
    alone = list(map(finished, loops_for(choice)))
    monkeypatch.setattr("fa_runner.training.recorded.measures.LEAST_ANGLES", 0)
    for method in ("scores", "angles"):
        monkeypatch.delattr(f"fa_runner.training.measures.Measures.{method}")
    for ours, theirs in zip(stacked(loops_for(choice)), alone, strict=True):
        for part in ("best", "angles", "initial_angles"):
            found, wanted = (flatten(getattr(it.progress, part)) for it in (ours, theirs))
            assert found.keys() == wanted.keys()
            for key in found.keys() - {"seconds"}:
                assert found[key] == (wanted[key] and pytest.approx(wanted[key], 1e-3, 1e-2))
        assert_same(outcome(ours)[1:3], outcome(theirs)[1:3], 2e-5)


def test_a_conv_net_with_batch_norm_stacks_under_bf16():
    choice = f"{CNN} mode=DFA precision=bf16 epochs=1".replace("=cnn", "=wide_cnn")
    pairs = zip(stacked(loops_for(choice)), loops_for(choice), loops_for(choice), strict=True)
    for ours, alone, start in pairs:
        steps = [
            loop.parts.model.conv1.weight - start.parts.model.conv1.weight
            for loop in (ours, finished(alone))
        ]
        assert (steps[0] - steps[1]).norm() < 0.1 * steps[1].norm()


def test_a_stack_stops_within_an_epoch_and_goes_on_stacked_or_singly():
    choice = f"{MLP} optimizer=adam model.dropout=0.3 batch_size=14"  # the last batch is short
    stack, files = RunStack(loops_for(choice)), [io.BytesIO() for _ in MEMBERS]
    for _ in range(4):
        stack.advance()
    resumed = loops_for(choice)
    for old, new, file in zip(stack.loops, resumed, files, strict=True):
        torch.save(stack.state_dict(old), file)
        new.load_state_dict(saved := torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        weight = saved["model"]["fc1.weight"]
        assert weight.untyped_storage().nbytes() == weight.nbytes
    assert_as_alone([*stacked(resumed[:2]), finished(resumed[2])], choice)
    stack.dissolve()
    assert_as_alone([finished(stack.loops[0]), *stacked(stack.loops[1:])], choice)


@pytest.mark.parametrize("leaves_by", ["checkpoint", "dissolving"])
def test_a_conv_net_goes_on_alone_though_its_moments_lay_otherwise_in_the_stack(leaves_by):
    choice = f"{CNN} mode=BP model.norm=none optimizer=adam"
    stack = RunStack(loops_for(choice))
    for _ in range(2):
        stack.advance()
    if leaves_by == "checkpoint":
        (loop,) = loops_for(choice, MEMBERS[:1])
        loop.load_state_dict(stack.state_dict(stack.loops[0]))
    else:
        stack.dissolve()
        loop = stack.loops[0]
    assert not loop.parts.model.conv2.weight.is_contiguous()
    assert_as_alone([finished(loop)], choice, MEMBERS[:1])


def test_a_gpus_dropout_kernel_draws_the_same_masks_in_a_stack(monkeypatch):
    def fused(x, p, training, inplace):
        return torch.native_dropout(x, p, True)[0] if training else x

    monkeypatch.setattr("torch.nn.functional.dropout", fused)
    assert_as_alone(stacked(loops_for(choice := f"{MLP} model.dropout=0.3")), choice)


def test_fused_attention_is_recorded_unless_it_draws_dropout_masks():
    attend = torch.ops.aten._scaled_dot_product_efficient_attention.default
    graph = torch.fx.Graph()
    nodes = [graph.call_function(attend, (None,) * 4 + (True, p)) for p in (0.0, 0.1)]
    assert [_draws_inside(node) for node in nodes] == [False, True]


@pytest.mark.parametrize("net", [MLP, CNN])
def test_a_member_that_diverges_does_not_disturb_the_others(net):
    choice, members = f"mode=BP {net} loss=mse epochs=1", ((0, 0.01), (0, 1e30), (1, 0.01))
    stack = RunStack(loops := loops_for(choice, members))
    outcomes = [stack.advance() for _ in range(2)][-1]
    assert [type(one) for one in outcomes] == [dict, FloatingPointError, dict]
    stack.dissolve()
    assert_as_alone(loops[::2], choice, members[::2])


class Wayward(nn.Module):
    pure = True  # which is true of some habits, and the recording notices the others

    def __init__(self, habit):
        super().__init__()
        self.first, self.last, self.habit = nn.Linear(64, 8), nn.Linear(8, 10), habit
        self.mixing = torch.rand(8)
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        h = self.first(x.flatten(1)).tanh()
        if self.habit == "jitters":
            h = h + torch.rand_like(h)
        if self.habit == "branches" and h.sum() > 0:
            h = -h
        if self.habit == "averages":
            self.mean = self.mean + h.detach().mean(0)
        if self.habit == "constrains":
            self.last.weight.data = self.last.weight.data.renorm(2, 0, 0.1)
        if self.habit == "gambles" and random.random() > 2:
            h = -h
        return self.last(h * self.mixing if self.habit == "hides" else h)


class Counting(Wayward):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * min(1, self.calls / 3)


WAYWARD = f"model=custom model._target_={__name__}.Wayward +model.habit"


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (f"{MLP} preconditioner=kfac", "K-FAC"),
        (f"{MLP} optimizer=adam optimizer._target_=torch.optim.Adamax", "Adamax is none of"),
        (f"{WAYWARD.replace('Wayward', 'Counting')}=none", "Counting may keep a state"),
        (f"{WAYWARD}=jitters", "draws random numbers inside rand_like"),
        (f"{MLP} mode=DRTP loss={{_target_:torch.nn.CrossEntropyLoss}}", "reads the loss anew"),
        (f"{WAYWARD}=gambles", "draws noise"),
        (f"{WAYWARD}=branches", "value in Python"),
        (f"{WAYWARD}=averages", "replaces a weight or a buffer"),
        (f"{WAYWARD}=constrains", "replaces a weight or a buffer"),
        (f"{WAYWARD}=hides", "no weight or buffer"),
    ],
)
def test_what_cannot_be_stacked_says_why_and_is_left_as_it_was(choice, cause):
    loops = loops_for(choice, MEMBERS[:2])
    with pytest.raises(Unrecordable, match=cause):
        RunStack(loops)
    assert_same(
        outcome(finished(loops[0])),
        outcome(finished(loops_for(choice, MEMBERS[:1])[0])),
        0,
        equal_nan=True,
    )


def test_a_users_own_model_is_stacked_if_it_says_that_it_is_pure():
    assert_as_alone(stacked(loops_for(f"{WAYWARD}=none")), f"{WAYWARD}=none")


@pytest.fixture
def uncompiled(monkeypatch):
    """Runs the very graph that Inductor would get, which takes a tenth of the time."""
    modules = []
    monkeypatch.setattr("fa_runner.training.recorded.compiler._COMPILED", {})
    monkeypatch.setattr(
        "fa_runner.training.recorded.compiler.compile_graph",
        lambda module, inputs: modules.append(module) or module,
    )
    return modules


@pytest.mark.parametrize(
    "choice",
    [
        f"{MLP} optimizer=adam optimizer.weight_decay=0.1 model.dropout=0.3",
        f"{CNN} optimizer=muon model.norm=none model.activation=relu",
        f"{MLP} optimizer=adamw mode=KP clip_norm=0.1 lr_scale={{fc1:0.5}}",
        f"{MLP} model.norm=batch optimizer=nag mode=NDFA",
    ],
)
def test_one_graph_is_compiled_for_all_seeds_and_rates(choice, uncompiled):
    assert_as_alone(
        list(map(finished, loops_for(f"{choice} compile=true", MEMBERS[::2]))), choice, MEMBERS[::2]
    )
    assert len(uncompiled) == 1


@pytest.mark.parametrize(
    "choice",
    [
        f"mode=PC {MLP}",  # which adds a multiple of a matrix product
        *in_zoo(*(f"mode={mode} {MLP}" for mode in ALL_MODES if mode != "PC")),
        *in_zoo(*(f"mode={mode} {CNN}" for mode in ("BP", "FA", "DFA", "local", "NDFA", "PC"))),
    ],
)
@pytest.mark.zoo
def test_inductor_gives_each_rule_the_steps_that_it_takes_without(choice):
    choice += " model.hidden=[10,10] model.activation=tanh"
    (loop,), (plain,) = (
        loops_for(f"{choice} compile=true", MEMBERS[:1]),
        loops_for(choice, MEMBERS[:1]),
    )
    start = [weight.detach().clone() for weight in plain.parts.model.parameters()]
    assert loop.warm_up() is None
    ours, theirs = (finished(it).parts.model.parameters() for it in (loop, plain))
    for first, second, before in zip(ours, theirs, start, strict=True):
        assert (first - second).norm() <= 0.01 * (second - before).norm() + 1e-6


def test_a_step_that_is_compiled_wrongly_is_not_used(uncompiled, monkeypatch):
    def negating(module, inputs):
        return lambda *tensors: [-(results := module(*tensors))[0], *results[1:]]

    monkeypatch.setattr("fa_runner.training.recorded.compiler.compile_graph", negating)
    choice = f"{MLP} mode=PC"
    (loop,) = loops_for(f"{choice} compile=true", MEMBERS[:1])
    assert "the compiled step does not give the gradients" in loop.warm_up()
    assert_as_alone([finished(loop)], choice, MEMBERS[:1])


def test_a_compiled_stack(uncompiled):
    choice = f"{MLP} optimizer=adam model.dropout=0.3 mode=DRTP"
    assert_as_alone(stacked(loops_for(f"{choice} compile=true")), choice)
    assert len(uncompiled) == 1


@pytest.mark.parametrize(
    "choice",
    [
        f"{MLP} mode=DRTP optimizer=adam model.dropout=0.3 batch_size=14",
        f"{MLP} mode=KP optimizer=muon clip_norm=0.1",
        f"{CNN} mode=local optimizer=adam",
        f"{MLP} mode=PC model.dropout=0.3 model.norm=batch",
        *(f"{MLP} mode={m} model.dropout=0.3" for m in ("NP", "MeZO", "DTP", "FF", "FDFA", "WM")),
        f"{MLP} mode=F3",
        f"{CNN} mode=uSF precision=bf16",
    ],
)
def test_a_replay_on_the_same_kernels_keeps_every_bit(choice, monkeypatch):
    plain, replayed = finished(*loops_for(choice, MEMBERS[:1])), *loops_for(choice, MEMBERS[:1])
    monkeypatch.setattr("fa_runner.training.recorded.kernels._MOST_MULTIPLICATIONS", 0)
    monkeypatch.setattr("fa_runner.training.recorded.step.LEAST_STEPS", 0)
    replayed.warm_up()
    monkeypatch.delattr("fa_runner.training.step.Step.gradients")
    assert_same(outcome(finished(replayed)), outcome(plain), 0)


def test_a_step_of_very_many_operations_is_not_replayed_unasked():
    for depth, pays in ((4, True), (20, False)):
        loop = loop_on(CPU, "mode=PCALM", "model=resmlp", f"model.depth={depth}", "batch_size=3")
        assert replay_pays(loop.settings, loop.step, steps=10**6) is pays
