import copy

import pytest
import torch
from architectures import Case
from nets import MODES, WITHOUT_KFAC, assert_same, awake, batch, convnet, gradients, mlp, randomised
from planning.test_wiring import Net
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import SetupError

PLAIN = {"step_control": "none", "fisher": "exact"}
LOSSES = {
    "ce": F.cross_entropy,
    "bce": lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 4).double()),
    "mse": lambda out, y: F.mse_loss(out, F.one_hot(y, 4).double()),
}


def stepped(model, x, y, mode="BP", loss="ce", **options):
    """The preconditioner after one step, with the gradients before and after it."""
    rule = awake(fa_runner.attach(model, mode, example=x))
    kfac = fa_runner.KFAC(rule, loss=loss, **options)
    raw = gradients(model, rule, x, y, LOSSES[loss])
    kfac.step()
    return kfac, raw, {name: model.get_parameter(name).grad for name in raw}


def factors(kfac, name):
    """G and A."""
    block = next(b for b in kfac._structure.kronecker if b.layers[0].name == name)
    return [f and f.mean.squeeze(1).squeeze(0) for f in (block.backward, block.forward)]


def joined(found, name):
    return torch.cat([found[f"{name}.weight"].flatten(1), found[f"{name}.bias"][:, None]], 1)


def damped(factor, damping):
    return factor + damping * factor.diag().mean() * torch.eye(len(factor), dtype=factor.dtype)


def gauss_newton(model, name, x, y, loss_fn):
    """The dense block JᵀHJ of a layer's [W b]."""

    def output(matrix):
        given = {f"{name}.weight": matrix[:, :-1], f"{name}.bias": matrix[:, -1]}
        return torch.func.functional_call(model, given, x)

    start = joined(dict(model.named_parameters()), name).detach()
    jacobian = torch.autograd.functional.jacobian(output, start).reshape(len(x) * 4, -1)
    hessian = torch.autograd.functional.hessian(lambda out: loss_fn(out, y), output(start))
    return jacobian.T @ hessian.reshape(len(jacobian), -1) @ jacobian


@pytest.mark.parametrize(
    ("linear", "loss"), [(False, "ce"), (False, "bce"), (False, "mse"), (True, "mse")]
)
def test_factors_equal_the_gauss_newton_blocks_where_kfac_is_exact(linear, loss):
    model, (x, y) = mlp(), batch(size=9 if linear else 1)
    if linear:
        model[1] = model[3] = nn.Identity()
    dense = {name: gauss_newton(model, name, x, y, LOSSES[loss]) for name in "024"}
    kfac = stepped(model, x, y, loss=loss, **PLAIN)[0]
    for name in "024":
        assert_same(torch.kron(*factors(kfac, name)), dense[name])


def test_the_empirical_factors_of_one_sample_are_its_squared_gradient():
    kfac, raw, _ = stepped(mlp(), *batch(size=1), fisher="empirical")
    gradient = joined(raw, "2").flatten()
    assert_same(torch.kron(*factors(kfac, "2")), gradient.outer(gradient))


@pytest.mark.parametrize("loss", LOSSES)
def test_sampled_factors_approach_the_exact_ones(loss):
    model, (x, y) = mlp(), batch(size=20000)
    model[4].weight.data *= 5
    exact = factors(stepped(copy.deepcopy(model), x, y, loss=loss, **PLAIN)[0], "0")[0]
    sampled = factors(stepped(model, x, y, loss=loss)[0], "0")[0]
    assert 0 < (sampled - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(("build", "shape"), [(mlp, (6,)), (convnet, (2, 8, 8))])
@pytest.mark.parametrize(("ours", "theirs"), [("exact", "type-2"), ("empirical", "empirical")])
def test_factors_match_curvlinops(build, shape, ours, theirs):
    from curvlinops import KFACLinearOperator

    model, (x, y) = build(), batch(*shape)
    peer = copy.deepcopy(model)
    operator = KFACLinearOperator(
        peer,
        nn.CrossEntropyLoss(),
        list(peer.parameters()),
        [(x, y)],
        fisher_type=theirs,
        separate_weight_and_bias=False,
        check_deterministic=False,
    )
    vector = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    product = dict(zip(vector, operator @ list(vector.values()), strict=True))
    kfac = stepped(model, x, y, fisher=ours)[0]
    for name in kfac.structure:
        backward, forward = factors(kfac, name)
        assert_same(backward @ joined(vector, name) @ forward, joined(product, name))


@pytest.mark.parametrize("which", ["both", "forward", "backward"])
@pytest.mark.parametrize("max_block", [1024, 4])
def test_the_update_is_the_damped_inverse_times_the_gradient(which, max_block):
    model, (x, y) = mlp(), batch()
    whole = factors(stepped(copy.deepcopy(model), x, y, **PLAIN)[0], "2")
    _, raw, update = stepped(
        model,
        x,
        y,
        damping=0.2,
        factors=which,
        max_forward_block=max_block,
        max_backward_block=max_block,
        **PLAIN,
    )
    kept = []
    # Sizes 7 and 9 split into blocks of 4 and of 3.
    for factor, side, block in zip(whole, ("backward", "forward"), (4, 3), strict=True):
        place = torch.arange(len(factor)) // (block if max_block == 4 else 99)
        scalar = factor.diag().mean() * torch.eye(len(factor), dtype=factor.dtype)
        kept.append(
            damped(factor * (place[:, None] == place), 0.2) if which in ("both", side) else scalar
        )
    assert_same(kept[0] @ joined(update, "2") @ kept[1], joined(raw, "2"))


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in WITHOUT_KFAC])
@pytest.mark.parametrize("fisher", ["sampled", "empirical"])
def test_preconditioning_the_parts_equals_preconditioning_their_product(mode, fisher):
    model, (x, y) = mlp(), batch(size=2)
    twin, plain = copy.deepcopy(model), copy.deepcopy(model)
    _, raw, expected = stepped(model, x, y, mode, fisher=fisher)
    assert_same(stepped(twin, x, y, mode, fisher=fisher, from_activations=True)[2], expected)
    assert not torch.allclose(raw["4.weight"], expected["4.weight"])
    if mode != "noisyDFA":  # whose sampled pass takes a draw of the noise
        assert_same(raw, gradients(plain, awake(fa_runner.attach(plain, mode, example=x)), x, y))


@pytest.mark.parametrize("mode", ["FA", "DFA", "DRTP"])
def test_the_backward_factor_comes_through_the_rules_own_feedback(mode):
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, mode, example=x)
    kfac = fa_runner.KFAC(rule, fisher="sampled" if mode == "DRTP" else "exact")
    gradients(model, rule, x, y)
    kfac.step()
    with torch.no_grad():
        p, slope, t = model(x).softmax(1), 1 - model[:4](x) ** 2, F.one_hot(y, 4).double()
    moment = t.diag_embed() if mode == "DRTP" else p.diag_embed() - p[:, :, None] * p[:, None]
    path = rule.feedback["4" if mode == "FA" else "3"] * slope[:, None]
    assert_same(factors(kfac, "2")[0], (path.mT @ moment @ path).mean(0))


@pytest.mark.parametrize(
    "options",
    [{"groups": 2, "stride": 2}, {"dilation": 2, "padding": "same", "padding_mode": "reflect"}],
)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_patches_reproduce_the_convolution(options, rank):
    conv = getattr(nn, f"Conv{rank}d")(4, 6, 3, **options).double()
    x = batch(4, *[5] * rank)[0]
    model = nn.Sequential(conv, nn.Flatten(), nn.Linear(conv(x)[0].numel(), 4)).double()
    forward = factors(stepped(model, x, batch()[1])[0], "0")[1]
    # [W b] A [W b]ᵀ is the second moment of each group's outputs.
    matrix = joined(dict(model.named_parameters()), "0").unflatten(0, (conv.groups, -1))
    outputs = conv(x).transpose(0, 1).reshape(conv.groups, 6 // conv.groups, -1)
    assert_same(matrix @ forward @ matrix.mT, outputs @ outputs.mT / outputs.shape[-1])


def test_the_uses_of_a_shared_weight_are_concatenated():
    model, (x, y) = Net(lambda m, h: m.fc2(h.tanh()).tanh(), fc2=nn.Linear(6, 6)), batch()
    model.fc2.load_state_dict(model.fc1.state_dict())
    apart = stepped(copy.deepcopy(model), x, y, **PLAIN)[0]
    model.fc2.weight, model.fc2.bias = model.fc1.weight, model.fc1.bias
    backward, forward = factors(stepped(model, x, y, **PLAIN)[0], "fc1")
    (g1, a1), (g2, a2) = factors(apart, "fc1"), factors(apart, "fc2")
    assert_same((backward, forward), (g1 + g2, (a1 + a2) / 2))


def test_a_bias_without_a_weight_has_a_backward_factor_only():
    model = mlp()
    model[2].weight.requires_grad_(False)
    kfac, raw, update = stepped(model, *batch(), damping=0.1, **PLAIN)
    assert kfac.structure["2"] == "G 7², bias only"
    assert_same(damped(factors(kfac, "2")[0], 0.1) @ update["2.bias"], raw["2.bias"])


def test_layers_that_read_one_tensor_share_the_forward_factor():
    parts = {
        "a": nn.Linear(6, 6),
        "b": nn.Linear(6, 6),
        "c": nn.Linear(6, 6, bias=False),
        "d": nn.Linear(6, 6),
    }
    model, (x, y) = Net(lambda m, h: m.a(h) * m.b(h) + m.c(h) + m.d(h.tanh()), **parts), batch()
    kfac = stepped(model, x, y)[0]
    assert [name for name, text in kfac.structure.items() if "shared with a" in text] == ["b"]
    assert "shared with" not in kfac.structure["c"] + kfac.structure["d"]
    rows = F.pad(model.fc1(x), (0, 1), value=1)
    assert_same(factors(kfac, "b")[1], rows.T @ rows / 5)


def test_other_parameters_get_the_diagonal_of_the_gauss_newton_matrix():
    model = Net(
        lambda m, h: m.norm(h) + m.shift, norm=nn.LayerNorm(6), shift=nn.Parameter(torch.ones(6))
    )
    kfac, raw, update = stepped(model, *batch(size=1), damping=0.1, **PLAIN)
    assert {kfac.structure[name] for name in ("norm.weight", "norm.bias", "shift")} == {"diagonal"}
    curvature = (model.head.weight.T @ factors(kfac, "head")[0] @ model.head.weight).diag()
    assert_same(update["shift"] * (curvature + 0.1 * curvature.mean()), raw["shift"])


@pytest.mark.parametrize("name", ["vit", "gpt2", "nn.LSTM", "our lstm, peepholes", "our resnet"])
@pytest.mark.parametrize("mode", ["BP", "DFA"])
def test_no_parameter_is_skipped(name, mode):
    case = Case(name)
    rule = case.attach(mode)
    if name == "gpt2":
        with pytest.raises(SetupError, match=r"'transformer\.wte\.weight'.*different kind"):
            fa_runner.KFAC(rule)
    kfac = fa_runner.KFAC(rule, step_control="none", diagonal=["*.wte.weight"] * (name == "gpt2"))
    raw = case.gradients(rule)
    kfac.step()
    for key, parameter in case.model.named_parameters():
        assert parameter.grad.isfinite().all()
        assert not torch.equal(parameter.grad, raw[key]), key
    for layer in rule.plan.layers:
        assert layer.name == "lm_head" or "⊗" in kfac.structure[layer.name]


def test_step_control():
    model, (x, y) = mlp(), batch()
    _, raw, update = stepped(copy.deepcopy(model), x, y, step_control="norm")
    assert_same([g.norm() for g in update.values()], [g.norm() for g in raw.values()])
    _, raw, free = stepped(copy.deepcopy(model), x, y, step_control="none")
    kl = sum((raw[name] * free[name]).sum() for name in raw) / 2
    assert_same(
        stepped(copy.deepcopy(model), x, y, step_control="kl", max_kl=2 * float(kl))[2], free
    )
    assert_same(
        stepped(model, x, y, step_control="kl", max_kl=float(kl) / 9)[2],
        {n: g / 3 for n, g in free.items()},
    )


def test_running_averages_warm_start_and_amortised_inverses():
    model, (x, y) = mlp(), batch()
    rule = fa_runner.attach(model, "BP", example=x)
    kfac = fa_runner.KFAC(rule, decay=0.6, warm_start=2, factor_every=3, inverse_every=6)
    forward, means, inverses = kfac._structure.kronecker[0].forward, [], []
    for step in range(8):
        gradients(model, rule, torch.full_like(x, step**0.5), y)
        kfac.step()
        means.append(float(forward.mean[0, 0, 0, 0]))
        inverses.append(forward.inverse)
    assert means == pytest.approx([0, 0.5, 0.5, 1.5, 1.5, 1.5, 3.3, 3.3])
    assert [s for s in range(1, 8) if inverses[s] is not inverses[s - 1]] == [1, 2, 4, 6]


def test_gradient_accumulation_equals_one_large_batch():
    model, (x, y) = mlp(), batch(size=6)
    expected = stepped(copy.deepcopy(model), x, y, "DRTP", fisher="empirical")[2]
    rule = fa_runner.attach(model, "DRTP", example=x)
    kfac = fa_runner.KFAC(rule, fisher="empirical")
    for part_x, part_y in zip(x.chunk(2), y.chunk(2), strict=True):
        rule.set_targets(part_y)
        (F.cross_entropy(model(part_x), part_y) / 2).backward()
    kfac.step()
    assert_same({name: p.grad for name, p in model.named_parameters()}, expected)


def test_blocks_shrink_to_the_memory_limit():
    model = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 4))
    rule = fa_runner.attach(model, "BP", example=torch.zeros(1, 1000))
    assert fa_runner.KFAC(rule, max_backward_block=1024).structure["0"] == "G 1000² ⊗ A 1001²"
    assert (
        fa_runner.KFAC(rule, max_backward_block=1024, memory_limit_mb=10).structure["0"]
        == "G 4×250² ⊗ A 4×251²"
    )
    with pytest.raises(SetupError, match="memory_limit_mb"):
        fa_runner.KFAC(rule, memory_limit_mb=0.001)


def test_a_failed_decomposition_raises_the_damping():
    model, (x, y) = mlp().float(), batch(size=2)
    update = stepped(model, x.float(), y, damping=0)[2]
    assert all(gradient.isfinite().all() for gradient in update.values())


def test_a_nan_is_reported():
    x, y = batch()
    with pytest.raises(FloatingPointError, match="not finite"):
        stepped(mlp(), x * torch.nan, y)


def test_angles_before_and_after_preconditioning():
    model, (x, y) = randomised(mlp()), batch()
    rule = fa_runner.attach(model, "BP", example=x)
    kfac = fa_runner.KFAC(rule)
    raw = gradients(model, rule, x, y)["0.weight"]
    kfac.step()
    state = copy.deepcopy(kfac.state_dict())
    angles = fa_runner.alignment(rule, F.cross_entropy, x, y, preconditioner=kfac)["0"]
    cosine = F.cosine_similarity(raw.flatten(), model[0].weight.grad.flatten(), 0)
    assert angles["gradient"] == 0
    assert angles["preconditioned"] == pytest.approx(float(cosine.acos().rad2deg()))
    assert_same(kfac.state_dict(), state, 0)
    assert not any(moment.count for moment in kfac._structure.moments())


def test_an_evaluation_pass_does_not_enter_the_factors():
    model, (x, y) = mlp(), batch()
    expected = stepped(copy.deepcopy(model), x, y)[2]
    rule = fa_runner.attach(model, "BP", example=x)
    kfac = fa_runner.KFAC(rule)
    model.eval()(100 * x)
    gradients(model.train(), rule, x, y)
    kfac.step()
    assert_same({name: p.grad for name, p in model.named_parameters()}, expected)


def test_one_output_has_no_softmax():
    rule = fa_runner.attach(nn.Sequential(nn.Linear(3, 1)), "BP", example=torch.ones(2, 3))
    with pytest.raises(SetupError, match="bce"):
        fa_runner.KFAC(rule, loss="ce")


@pytest.mark.parametrize("fisher", ["exact", "sampled"])
def test_the_diagonal_is_that_of_one_sample_at_any_batch_size(fisher):
    model, (x, y) = Net(lambda m, h: m.norm(h), norm=nn.LayerNorm(6)), batch(size=1)
    single = stepped(copy.deepcopy(model), x, y, **PLAIN)[0]
    rule = fa_runner.attach(model, "BP", example=x)
    repeated = fa_runner.KFAC(rule, fisher=fisher, decay=0.9999, factor_every=1)
    for _ in range(300):
        gradients(model, rule, x.repeat_interleave(16, 0), y.repeat(16))
        repeated.step()
    expected, found = (k._structure.diagonal[1].moment.mean.sum() for k in (single, repeated))
    assert float(found / expected) == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize("mode", ["BP", "DFA", "DRTP"])
def test_training_goes_on_after_a_grad_scaler_overflows(mode):
    model, (x, y) = mlp().float(), batch()
    x = x.float()
    scaler, before = torch.amp.GradScaler("cpu", init_scale=2.0**24), F.cross_entropy(model(x), y)
    rule = fa_runner.attach(model, mode, example=x)
    kfac, optimizer = fa_runner.KFAC(rule), torch.optim.SGD(model.parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        rule.set_targets(y)
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        kfac.step()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**24
    assert loss < before
    assert all(moment.inverse.isfinite().all() for moment in kfac._structure.moments())


def test_parameters_may_be_frozen_later():
    model, (x, y) = Net(lambda m, h: m.norm(h), norm=nn.LayerNorm(6)), batch()
    rule = fa_runner.attach(model, "BP", example=x)
    kfac = fa_runner.KFAC(rule)
    model.norm.requires_grad_(False)
    F.cross_entropy(model(x), y).backward()
    raw = model.fc1.weight.grad.clone()
    kfac.step()
    assert model.norm.weight.grad is None
    assert not torch.allclose(model.fc1.weight.grad, raw)


def test_a_model_in_place_of_the_rule_is_refused():
    with pytest.raises(SetupError, match="attach"):
        fa_runner.KFAC(mlp())


class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.fc = nn.GRU(3, 5, batch_first=True), nn.Linear(5, 2)

    def forward(self, x):
        return self.fc(self.gru(x)[0][:, -1])


def test_a_state_from_when_a_gru_had_no_factors_still_loads():
    def preconditioned(**options):
        model = LastState()
        rule = fa_runner.attach(model, "BP", example=x)
        return rule, fa_runner.KFAC(rule, loss="ce", warm_start=0, **options)

    x, y = torch.randn(8, 4, 3), torch.arange(8) % 2
    rule, earlier = preconditioned(diagonal=["gru.*"])
    rule.backward(F.cross_entropy, x, y)
    earlier.step()
    rule, today = preconditioned()
    assert today.structure != earlier.structure
    today.load_state_dict(earlier.state_dict())
    assert today.structure == earlier.structure
    rule.backward(F.cross_entropy, x, y)
    today.step()
    assert all(weight.grad.isfinite().all() for weight in rule.model.parameters())
