"""A gradient that the rule had no part in is an error, whatever hid the pass from it."""

import copy
import subprocess
import sys

import pytest
import torch
from commands import ONE_THREAD
from nets import assert_same, awake, batch, gradients, mlp
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fa_runner

both_families = pytest.mark.parametrize("mode", ["FA", "DFA"])
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def through(call, model, x, y):
    model.zero_grad()
    F.cross_entropy(call(x), y).backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)


@pytest.fixture
def compiler_at_its_defaults():
    assert torch._dynamo.config.skip_nnmodule_hook_guards
    torch.compiler.reset()


@pytest.mark.parametrize("mode", ["FA", "DFA", "shallow"])
@pytest.mark.parametrize("compiled", ["module", "function"])
@pytest.mark.usefixtures("compiler_at_its_defaults")
def test_a_compiled_graph_is_never_stale(mode, compiled):
    def fast(model):
        return torch.compile(model if compiled == "module" else lambda x: model(x), backend="eager")

    early, late, (x, y) = Chain(), Chain(), batch()
    call = fast(early)
    backprop = through(call, early, x, y)
    rule = fa_runner.attach(early, mode, example=x)
    assert_same(through(call, early, x, y), gradients(early, rule, x, y))
    rule.remove()
    assert_same(through(call, early, x, y), backprop)
    rule = fa_runner.attach(late, mode, example=x)
    assert_same(through(fast(late), late, x, y), gradients(late, rule, x, y))


@pytest.mark.usefixtures("compiler_at_its_defaults")
def test_a_compiled_graph_notices_a_hook_on_a_module_that_had_others():
    model, (x, y) = Chain(), batch()
    call = torch.compile(lambda x: model(x), backend="eager")
    for taps in (["layers.2:input"], ["layers.1"], ["layers.1", "layers.3"], ["layers.2"]):
        rule = fa_runner.attach(model, "DFA", example=x, taps=taps)
        assert_same(through(call, model, x, y), gradients(model, rule, x, y))
        rule.remove()


@pytest.mark.parametrize("mode", ["BP", "FA"])
@pytest.mark.usefixtures("compiler_at_its_defaults")
def test_a_model_that_has_run_compiled_can_be_measured_and_preconditioned(mode):
    model, (x, y), found = Chain(), batch(), []
    twin = copy.deepcopy(model)
    twin.compile(backend="eager")
    for net in (model, twin):
        rule = fa_runner.attach(net, mode, example=x)
        gradients(net, rule, x, y)
        angles = fa_runner.alignment(rule, F.cross_entropy, x, y)
        kfac = fa_runner.KFAC(rule)
        gradients(net, rule, x, y)
        kfac.step()
        deltas = [layer["delta"] for layer in angles.values()]
        found.append((deltas, [p.grad for p in net.parameters()]))
    assert_same(*found, 1e-6)


def by_hand(model, x):
    return lambda x: F.linear(F.linear(x, model[0].weight).tanh(), model[2].weight)[:, :4]


COPIES = {
    "trace": torch.jit.trace,
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "function": by_hand,
}


@both_families
@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("has_trained", [False, True])
def test_a_copy_without_hooks_is_noticed(mode, kind, has_trained):
    model, (x, y) = mlp(), batch()
    call = COPIES[kind](model, x)
    rule = fa_runner.attach(model, mode, example=x)
    if has_trained:
        gradients(model, rule, x, y)
    with pytest.raises(RuntimeError, match=f"a pass that {mode} did not see"):
        through(call, model, x, y)
    with rule.paused():
        F.cross_entropy(call(x), y).backward()


@both_families
@pytest.mark.parametrize("kind", [*COPIES, "features"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_pass_without_hooks_is_noticed_beside_one_with_them(mode, kind, compiled):
    model, (x, y), seen = mlp(), batch(), []
    model[3].register_forward_hook(lambda module, args, h: seen.append(h))
    bare = COPIES.get(kind, lambda *_: lambda x: F.linear(seen[-1], model[4].weight))(model, x)
    fa_runner.attach(model, mode, example=x)
    hooked = torch.compile(model, backend="aot_eager") if compiled else model
    with pytest.raises(RuntimeError, match=f"a pass that {mode} did not see"):
        (F.cross_entropy(hooked(x), y) + F.cross_entropy(bare(x), y)).backward()


PENALTIES = {
    "pull": lambda w, v: (w - 1).square().sum() + v.abs().sum(),
    "orthogonality": lambda w, v: (w @ w.T - torch.eye(len(w))).square().sum(),
    "path": lambda w, v: (v @ w).norm(),
    "spectral": lambda w, v: (
        w.new_ones(len(w)) @ w @ w.new_ones(6) + torch.linalg.matrix_norm(v, 2)
    ),
    "smoothness": lambda w, v: (w @ w.new_ones(6, 6).tril()).square().sum(),
}


@both_families
@pytest.mark.parametrize("kind", PENALTIES)
def test_a_penalty_on_the_weights_is_no_pass(mode, kind):
    model, (x, y) = mlp(), batch()
    weights = model[0].weight, model[2].weight
    true = torch.autograd.grad(PENALTIES[kind](*weights), weights[0])[0]
    rule = fa_runner.attach(model, mode, example=x)
    plain = gradients(model, rule, x, y)["0.weight"]
    both = gradients(model, rule, x, y, lambda *p: F.cross_entropy(*p) + PENALTIES[kind](*weights))
    assert_same(both["0.weight"], plain + true)


@pytest.mark.parametrize("mode", ["FA", "DFA", "DRTP", "local"])
@pytest.mark.parametrize("kind", ["trace", "export"])
def test_a_model_is_exported_after_attach_for_inference_alone(mode, kind):
    model, (x, y) = mlp(), batch()
    rule = awake(fa_runner.attach(model, mode, example=x))
    expected = gradients(model, rule, x, y)
    with pytest.raises(RuntimeError, match="would train by backprop"):
        COPIES[kind](model, x)
    exported = COPIES[kind](model.eval(), x)
    assert_same(exported(x), model(x))
    with pytest.raises(RuntimeError, match="did not see"):
        through(exported, model, x, y)
    assert_same(gradients(model.train(), rule, x, y), expected, 0)


def test_the_output_layer_on_its_own_drops_no_signal_in_silence():
    model, (x, _), seen = mlp(), batch(), []
    fa_runner.attach(model, "DFA", example=x)
    model[3].register_forward_hook(lambda module, args, h: seen.append(h))
    model(x)
    with pytest.raises(RuntimeError, match="outside a call of the model"):
        model[4](seen[0])


@both_families
def test_unusual_but_sound_loops_are_let_through(mode):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x)
    once, weight = gradients(model, rule, x, y)["2.weight"], model[2].weight
    model.zero_grad()
    weight.abs().sum().backward()
    losses = [F.cross_entropy(model(x), y) for _ in range(2)]
    (weight - 1).square().sum().backward()
    for loss in (*losses, losses[0]):
        loss.backward(retain_graph=True)
    (weight - 1).square().sum().backward()
    assert_same(weight.grad, 3 * once + (weight.sign() + 4 * (weight - 1)).detach())
    with rule.paused():
        loss = F.cross_entropy(model(x), y)
    for _ in range(3):
        model.zero_grad()
        loss.backward(retain_graph=True)


@both_families
@pytest.mark.parametrize("twist", ["frozen", "copied", "also called"])
def test_the_watch_is_not_switched_off_by_accident(mode, twist):
    model, (x, y) = mlp(), batch()
    fa_runner.attach(model, mode, example=x)
    model[0].requires_grad_(twist != "frozen")
    model = copy.deepcopy(model) if twist == "copied" else model
    with pytest.raises(RuntimeError, match="did not see"):
        for _ in range(2):
            model.zero_grad()
            if twist != "frozen":
                model(x)
            F.cross_entropy(by_hand(model, x)(x), y).backward()


def test_backward_passes_that_meet_no_node_of_the_rule_are_let_through():
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "FA", example=x, layers={"4": "BP"})
    once = gradients(model, rule, x, y)["2.weight"]
    for loss in [F.cross_entropy(model(x), y) for _ in range(3)]:
        loss.backward()
    assert_same(model[2].weight.grad, 4 * once)
    for _ in range(3):
        model[:3](x).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_of_a_weight_is_refused(reentrant):
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.w, self.saves = nn.Linear(6, 4), nn.Parameter(torch.randn(4, 4)), False

        def forward(self, x):
            h, product = self.first(x).tanh(), lambda h: h @ self.w
            return checkpoint(product, h, use_reentrant=reentrant) if self.saves else product(h)

    model, (x, y) = Bare().double(), batch()
    rule = fa_runner.attach(model, "FA", example=x)
    expected = gradients(model, rule, x, y)
    assert_same(through(lambda x: checkpoint(model, x, use_reentrant=False), model, x, y), expected)
    model.saves = True
    with pytest.raises(RuntimeError, match="Checkpoint the whole module"):
        model(x)


def test_an_overflow_does_not_stay_in_the_rules_own_gradients():
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "DKP", example=x)
    gradients(model, rule, x, y, lambda output, y: F.cross_entropy(output, y) * torch.inf)
    gradients(model, rule, x, y)  # after a step that a GradScaler has skipped
    assert all(matrix.grad.isfinite().all() for matrix in rule.parameters())


@pytest.mark.parametrize("mode", ["BP", "FA", "DFA", "shallow"])
@pytest.mark.parametrize("transform", ["vmap", "grad", "jacrev"])
def test_torch_func_is_right_or_refused_by_name(mode, transform):
    model, (x, y) = mlp(), batch()
    expected = gradients(model, None, x, y)["0.weight"]
    rule = fa_runner.attach(model, mode, example=x)

    def loss(weight):
        return F.cross_entropy(torch.func.functional_call(model, {"0.weight": weight}, x), y)

    def gradient():
        weight = model[0].weight.detach()
        if transform != "vmap":
            return getattr(torch.func, transform)(loss)(weight)
        stacked = torch.stack([weight] * 2).requires_grad_()
        return torch.autograd.grad(torch.vmap(loss)(stacked).sum(), stacked)[0][1]

    with rule.paused():
        assert_same(gradient(), expected)
    if mode == "BP":
        assert_same(gradient(), expected)
    else:
        with pytest.raises(RuntimeError, match=rf"{mode} cannot act under vmap"):
            gradient()
    assert_same(torch.vmap(model)(x[:, None])[:, 0], model(x))


def test_removing_the_last_rule_takes_its_hook_off_the_optimizers():
    from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

    from fa_runner.hooks.optimizer_sync import OptimizerSync

    for learned in list(OptimizerSync._watched):  # other tests' rules
        learned.remove()
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "KP", example=x)
    gradients(model, rule, x, y)
    during = len(hooks)
    rule.remove()
    assert len(hooks) == during - 1


def test_fsdp_is_refused_by_name(tmp_path):
    code = f"""
import pytest, torch, fa_runner
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
x, cpu = torch.ones(2, 3), torch.device("cpu")
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
for shard in (
    lambda model: fully_shard(model, mesh=mesh),
    lambda model: fully_shard(model[0], mesh=mesh) and model,
    lambda model: FullyShardedDataParallel(model, device_id=cpu),
):
    first, second = (torch.nn.Sequential(*map(torch.nn.Linear, (3, 3), (3, 3))) for _ in "ab")
    with pytest.raises(fa_runner.SetupError, match="FSDP"):
        fa_runner.attach(shard(first), "FA", example=x)
    fa_runner.attach(second, "FA", example=x)
    with pytest.raises(RuntimeError, match="FSDP is not"):
        shard(second)(x)
"""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=ONE_THREAD | loopback, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
