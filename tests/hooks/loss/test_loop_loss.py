"""Every rule follows the loop's own loss, with nothing set.

The reference is the plain mean loss on a batch in which each row is repeated as often as it is
weighted. tests/rules/ checks that case against each rule's formula.
"""

import copy
from functools import partial

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from nets import (
    ENERGIES,
    MODES,
    WHOLE_PASS,
    WITH_HEADS,
    WITHOUT_KFAC,
    assert_same,
    awake,
    batch,
    mlp,
)
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner.hooks.state import LateChecks

READERS = ["DRTP", "sDFA", "F3", *WITH_HEADS, "PEPITA", *ENERGIES, "DTP"]
FUNCTIONS = {"ce": F.cross_entropy, "bce": F.binary_cross_entropy_with_logits, "mse": F.mse_loss}


def trained(mode, loss_fn, x, y, *, plain=False, kfac=None, build=mlp, scale=None, **options):
    """The gradients of the model and of the rule's own parameters."""
    torch.manual_seed(0)
    model = build()
    quiet = {"noise_mean": 0, "noise_std": 0} if mode == "noisyDFA" else {}
    rule = awake(fa_runner.attach(model, mode, example=x[:3], **quiet, **options))
    if scale:
        rule.loss_scale = scale
    preconditioner = kfac and fa_runner.KFAC(rule, **kfac)
    if plain and mode not in WHOLE_PASS:
        rule.set_targets(y, range(len(y)))
        loss_fn(model(x), y).backward()
    else:
        rule.backward(loss_fn, x, y, range(len(y)))
    if preconditioner:
        preconditioner.step()
    # KP's follow at the optimizer's step, and DTP's learn from noise that is drawn for each row.
    learned = [] if mode in ("KP", "DTP") else list(rule.parameters())
    return [p.grad for p in (*model.parameters(), *learned) if p.grad is not None]


def times(factor, gradients):
    return [factor * gradient for gradient in gradients]


@st.composite
def losses(draw):
    """A loss, its targets, how often it counts each of 8 rows, and the mean loss of one row."""
    labels, kind = torch.randint(4, (8,)), draw(st.sampled_from(["ce", "soft", "bce", "mse"]))
    labels[:2] = torch.tensor([0, 1])
    summed = draw(st.booleans())
    if kind == "ce":
        ignored = draw(st.sampled_from([-100, -1, 0, 3, 255]))
        labels[-1] = ignored
        smoothing = draw(st.sampled_from([0, 0, 0.2]))
        weights = torch.tensor([1, 1, 1, 1] if smoothing else draw(st.permutations([1, 1, 2, 5])))
        counts = weights[labels.clamp(0, 3)] * (labels != ignored)
        own = nn.CrossEntropyLoss(
            weights.double(),
            ignore_index=ignored,
            reduction="sum" if summed else "mean",
            label_smoothing=smoothing,
        )
        mean = partial(F.cross_entropy, label_smoothing=smoothing)
        return own, labels, counts, mean, counts.sum() if summed else 1
    targets = torch.rand(8, 4, dtype=torch.float64)
    targets = targets / targets.sum(1, True) if kind == "soft" else targets
    counts = torch.tensor(draw(st.permutations([1, 1, 1, 1, 0, 0, 2, 3])))
    counts = counts if draw(st.booleans()) else torch.ones(8).long()
    mean = FUNCTIONS.get(kind, F.cross_entropy)

    def own(output, y):
        total = mean(output, y, reduction="none").reshape(8, -1).mean(1) @ counts.double()
        return total if summed else total / counts.sum()

    return own, targets, counts, mean, counts.sum() if summed else 1


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "NP"])  # which draws by row
@settings(max_examples=12, phases=[Phase.generate])
@given(data=st.data(), seed=st.integers(0, 99))
def test_any_standard_loss_at_any_scale_equals_the_mean_over_repeated_rows(mode, data, seed):
    torch.manual_seed(seed)
    x = batch(size=8)[0]
    own, y, counts, mean, size = data.draw(losses())
    assume(mode != "CwComp" or not y.is_floating_point())
    scale = data.draw(st.sampled_from([1, 1 / 3, 65536, 1e-4]))
    fisher = data.draw(st.sampled_from([None, "exact", "empirical"]))
    kfac = {"fisher": fisher} if fisher and mode not in WITHOUT_KFAC else None
    plain = data.draw(st.booleans())
    found = trained(mode, lambda *pair: scale * own(*pair), x, y, plain=plain, kfac=kfac)
    repeated = (part.repeat_interleave(counts, 0) for part in (x, y))
    expected = trained(mode, mean, *repeated, kfac=kfac)
    assert_same(times(1 / scale / float(size), found), expected, 1e-7)


@pytest.mark.parametrize("mode", [mode for mode in READERS if mode not in WHOLE_PASS])
def test_a_grad_scaler_with_half_precision_and_accumulation(mode):
    (x, y), single = batch(size=16), lambda: mlp().float()
    expected, x = trained(mode, F.cross_entropy, x.float(), y, build=single), x.float()
    torch.manual_seed(0)
    rule = awake(fa_runner.attach(model := single(), mode, example=x))
    parameters, scaler = [*model.parameters(), *rule.parameters()], torch.amp.GradScaler("cpu", 512)
    parts = torch.arange(16).chunk(1 if mode == "predsim" else 4)  # whose pairs lie within a batch
    for rows in parts:
        rule.set_targets(y[rows], rows)
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x[rows]), y[rows]) / len(parts)
        scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(parameters, 0))
    for parameter, gradient in zip(parameters, expected, strict=True):
        assert (parameter.grad - gradient).norm() < 0.01 * gradient.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gap", [1, 12, 30, 200])
def test_rows_that_are_predicted_too_well_to_have_an_error_keep_their_weight(dtype, gap):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Identity(), nn.Linear(8, 4, bias=False))
    y, weights = torch.arange(8) % 4, torch.tensor([1.0, 2, 3, 10])
    model[0].weight.data = torch.eye(8)
    model[2].weight.data = F.one_hot(y).T * torch.tensor([gap] * 4 + [0.5] * 4)
    rule = fa_runner.attach(model.to(dtype), "DRTP", example=(x := torch.eye(8, dtype=dtype)))
    rule.backward(lambda z, y: F.cross_entropy(z.float(), y, weights), x, y)
    expected = (weights[y, None] / 32 * rule.feedback["0"][y].float()).T
    assert_same(model[0].weight.grad.float(), expected, max(1e-5, torch.finfo(dtype).eps))


WEIGHTS = torch.tensor([1.0, 0.05, 10, 2], dtype=torch.float64)
SOFT = torch.arange(48.0, dtype=torch.float64).view(12, 4).cos().softmax(1)
LABELS = torch.arange(12) % 4


@pytest.mark.parametrize(
    ("loss_fn", "y"),
    [
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1, ignore_index=1), LABELS),
        (nn.CrossEntropyLoss(WEIGHTS), SOFT),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.3), SOFT),
        (nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS.flip(0)), (SOFT > 0.25).double()),
        (lambda z, y: ((z - y) ** 2 * WEIGHTS).sum(), SOFT),
        (lambda z, y: F.kl_div(z.log_softmax(1), y, reduction="batchmean"), SOFT),
        (lambda z, y: F.binary_cross_entropy(z.sigmoid(), y), SOFT),
        (lambda z, y: F.mse_loss(z, F.one_hot(y, 4).double()), LABELS),
        (lambda z, y: (z.logsumexp(1) - z.gather(1, y[:, None])[:, 0]).mean(), LABELS),
        (lambda z, y: -F.cross_entropy(z, y), LABELS),
    ],
)
def test_a_head_learns_the_very_loss_that_the_loop_has(loss_fn, y):
    x = batch(size=12)[0]
    assert_same(*(trained("local", loss_fn, x, y, plain=plain) for plain in (True, False)), 1e-7)


@pytest.mark.parametrize("kind", ["bce", "mse"])
def test_one_output_and_one_row_do_not_hide_the_kind_of_loss(kind):
    x, y = batch(size=1)[0], torch.ones(1, 1, dtype=torch.float64)
    each = partial(
        trained,
        "local",
        FUNCTIONS[kind],
        x,
        y,
        build=lambda: mlp().append(nn.Linear(4, 1).double()),
    )
    assert_same(each(plain=True), each(plain=False))


@pytest.mark.parametrize("mode", ["DRTP", "local"])
def test_ignored_pixels_of_a_map_send_nothing(mode):
    def build():
        return nn.Sequential(nn.Conv2d(2, 3, 1), nn.Tanh(), nn.Conv2d(3, 4, 1)).double()

    x, y = batch(2, 2, 3)[0], torch.randint(4, (5, 2, 3))
    found = trained(mode, nn.CrossEntropyLoss(ignore_index=0), x, y, plain=True, build=build)
    assert_same(found, trained(mode, F.cross_entropy, x, y.where(y > 0, -100), build=build))


def test_a_summed_loss_under_heads_that_read_each_position():
    def build():
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Flatten(), nn.Linear(24, 4)).double()

    x, y = batch(3, 6)
    summed = trained("local", nn.CrossEntropyLoss(reduction="sum"), x, y, build=build)
    assert_same(summed, times(5, trained("local", F.cross_entropy, x, y, build=build)))


def test_a_head_goes_through_the_models_last_sigmoid():
    (x, _), y = batch(size=12), SOFT
    inside = trained("local", F.mse_loss, x, y, build=lambda: mlp().append(nn.Sigmoid()))
    assert_same(inside, trained("local", lambda z, y: F.mse_loss(z.sigmoid(), y), x, y))


def focal(output, y):
    each = F.cross_entropy(output, y, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def huber(output, y):
    return F.huber_loss(output, F.one_hot(y, 4).double(), delta=100)


UNREADABLE = [focal, huber, F.multi_margin_loss, lambda z, y: F.cross_entropy(z / 2, y)]


@pytest.mark.parametrize("loss_fn", UNREADABLE)
@pytest.mark.parametrize("mode", MODES)
def test_a_loss_that_cannot_be_read_is_refused_only_where_it_is_needed(mode, loss_fn):
    run = partial(trained, mode, loss_fn, *batch(size=12), plain=True)
    if mode not in READERS:
        assert run()[-1].any()
        return
    with pytest.raises(RuntimeError, match=r"cannot be read.*(loss_scale|head_loss=|F3 loss=)"):
        run()


@pytest.mark.parametrize(
    ("mode", "named"),
    [("DRTP", {}), ("F3", {"loss": "ce"}), ("predsim", {"head_loss": F.cross_entropy})],
)
def test_what_the_error_names_gives_the_right_gradient(mode, named):
    x, y = batch(size=12)
    found = trained(mode, lambda *pair: 3 * focal(*pair), x, y, plain=True, scale=3, **named)
    assert_same(found[:4], times(3, trained(mode, F.cross_entropy, x, y)[:4]))


@pytest.mark.parametrize("mode", ["local", "NDFA"])
def test_a_head_learns_any_loss_whose_function_it_has(mode):
    x, y = batch(size=12)
    found = trained(mode, lambda *pair: 8 * focal(*pair), x, y, plain=True, head_loss=focal)
    assert_same(found, times(8, trained(mode, focal, x, y)))


def test_logits_that_the_loss_changes_in_place_are_not_misread():
    for mode in ("DRTP", "PEPITA"):
        with pytest.raises(RuntimeError, match=r"cannot be read|in place"):
            trained(mode, lambda z, y: F.cross_entropy(z.div_(2), y), *batch(size=12))


def test_stale_targets_do_not_fit_the_loss():
    x, y = batch(size=12)
    with pytest.raises(RuntimeError, match="the given targets"):
        trained("DRTP", lambda z, _: F.cross_entropy(z, y), x, y.roll(1), plain=True)


@pytest.mark.parametrize("mode", ["sDFA", "DFA"])
def test_sdfa_and_kfac_need_no_targets_for_hard_labels(mode):
    (x, y), loss_fn = batch(size=12), nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, reduction="sum")
    expected = trained(mode, loss_fn, x, y, kfac={"seed": 0})
    torch.manual_seed(0)
    kfac = fa_runner.KFAC(fa_runner.attach(model := mlp(), mode, example=x))
    loss_fn(model(x), y).backward()
    kfac.step()
    assert_same([p.grad for p in model.parameters()], expected)
    with pytest.raises(RuntimeError, match=r"rule\.set_targets\(y\)"):
        F.mse_loss(model(x), SOFT).backward()


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_kfac_reads_the_kind_of_loss(kind):
    run = partial(trained, "DFA", FUNCTIONS[kind], batch(size=12)[0], SOFT)
    assert_same(run(kfac={"seed": 0}), run(kfac={"loss": kind}), 0)


def test_kfac_draws_the_same_with_and_without_ignored_rows():
    x, y = batch(size=12)
    found = trained("DFA", nn.CrossEntropyLoss(ignore_index=0), x, y, kfac={"seed": 0})
    assert_same(found, trained("DFA", F.cross_entropy, x[y > 0], y[y > 0], kfac={"seed": 0}))


def test_f3_remembers_each_samples_own_error():
    model, (x, y) = mlp(), batch(size=12)
    rule = fa_runner.attach(model, "F3", example=x)
    output, _ = rule.backward(nn.CrossEntropyLoss(WEIGHTS, ignore_index=0), x, y, range(12))
    own = (output.softmax(1) - F.one_hot(y, 4)).where(y[:, None] > 0, torch.nan)
    assert_same(rule.state_dict()["rule 0/errors"], own.detach(), equal_nan=True)


class Scaled(fa_runner.DirectRule):
    """DRTP from `loss_scale` and `size`."""

    needs_targets = True

    def source(self, error, batch):
        return batch.targets * batch.loss_scale / batch.size


def test_loss_scale_over_size_is_each_rows_weight():
    run = partial(trained, loss_fn=nn.CrossEntropyLoss(WEIGHTS, ignore_index=0), y=LABELS)
    x = batch(size=12)[0]
    assert_same(run(Scaled, x=x), run("DRTP", x=x))


@pytest.mark.parametrize("mode", ["DRTP", "local", "predsim"])
def test_update_in_forward_asks_the_loss_or_checks_what_it_assumed(mode):
    x, y = batch(size=12)
    early = partial(trained, mode, x=x, y=y, update_in_forward=True)
    weighted = nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, reduction="sum")
    assert_same(early(weighted), trained(mode, weighted, x, y))

    def doubled(output, y):
        return 2 * F.cross_entropy(output, y)

    assert_same(early(doubled, plain=True, scale=2), trained(mode, doubled, x, y))
    for loss_fn in (weighted, doubled):
        with pytest.raises(RuntimeError, match="not the one that update_in_forward assumed"):
            early(loss_fn, plain=True)


def test_update_in_forward_notices_another_kind_of_loss_under_heads():
    with pytest.raises(RuntimeError, match="head_loss"):
        trained(
            "local", FUNCTIONS["bce"], batch(size=12)[0], SOFT, plain=True, update_in_forward=True
        )


def test_a_compiled_model_reads_each_steps_loss():
    torch.compiler.reset()
    model, (x, _) = mlp(), batch(size=12)
    twin = copy.deepcopy(model)
    rules = [fa_runner.attach(network, "DRTP", example=x) for network in (model, twin)]
    twin.compile(fullgraph=True, backend="aot_eager")
    for loss_fn in (F.cross_entropy, nn.CrossEntropyLoss(WEIGHTS, ignore_index=0, reduction="sum")):
        for rule in rules:
            rule.backward(loss_fn, x, LABELS)
        assert_same(twin[0].weight.grad, model[0].weight.grad)
    with pytest.raises(RuntimeError, match="cannot be read"):
        rules[1].backward(focal, x, LABELS)


@pytest.mark.parametrize("mode", READERS)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_reading_never_waits_for_the_device(mode, smoothing):
    """A meta tensor has no values, so any wait for one would raise."""
    x, y = (part.to("meta") for part in batch())
    loss_fn = nn.CrossEntropyLoss(WEIGHTS.to("meta"), label_smoothing=smoothing)
    rule = fa_runner.attach(model := mlp().to("meta"), mode, example=x)
    rule.backward(loss_fn, x, y, range(5))
    assert model[0].weight.grad.is_meta


@pytest.mark.cuda
def test_a_gpu_reports_a_failed_check_a_step_late():
    checks = LateChecks()
    for holds in (True, False, True):
        checks.require(torch.tensor(holds).cuda(), "It failed.")
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="earlier step: It failed"):
        checks.raise_failures()


@pytest.mark.cuda
@pytest.mark.parametrize("mode", READERS)
def test_a_gpu_reads_the_loss_as_the_cpu_does_and_waits_only_once(mode):
    x, loss_fn = batch(size=12)[0], nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, reduction="sum")
    model = mlp()
    twin = copy.deepcopy(model).cuda()
    here = awake(fa_runner.attach(model, mode, example=x))
    there = awake(fa_runner.attach(twin, mode, example=x.cuda()))
    on_gpu = copy.deepcopy(loss_fn).cuda(), x.cuda(), LABELS.cuda(), range(12)
    try:
        for waits in ("default", "error"):
            here.backward(loss_fn, x, LABELS, range(12))
            torch.cuda.set_sync_debug_mode(waits)
            there.backward(*on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(twin[0].weight.grad.cpu(), model[0].weight.grad, 1e-8)
