"""Each task's figures, worked out again from the loaded model."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from commands import read_metrics
from loops import settings_for
from nets import MODES
from PIL import Image
from sklearn import metrics
from torch import nn
from torch.nn import functional as F

from fa_runner import SetupError, load_model
from fa_runner.cli import report
from fa_runner.training.loop import Loop
from fa_runner.training.setup.assembly import assemble
from fa_runner.training.setup.data import load_data

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(5, 3, (120, 4))
TOKENS = RANDOM.integers(0, 6, (60, 5))
TEXT = "".join(f"{n} is {'odd' if n % 2 else 'even'}\n" for n in range(60))
SMALL_TEXT = ("dataset=text", "dataset.path=t.txt", "dataset.context=8", "model.width=8")


@pytest.fixture
def on_arrays(fa_run, tmp_path):
    def run(x, y, *overrides):
        np.savez(tmp_path / "d.npz", x_train=x[20:], y_train=y[20:], x_test=x[:20], y_test=y[:20])
        return fa_run("dataset=npz", "dataset.path=d.npz", "batch_size=7", *overrides)

    return run


@pytest.mark.parametrize("model", ["transformer", "lstm", "gru"])
def test_perplexity_is_over_every_character_of_the_stretch(fa_run, tmp_path, model):
    (tmp_path / "t.txt").write_text(TEXT)
    result = fa_run(*SMALL_TEXT, f"model={model}", "label_smoothing=0.2").result
    trained, stretch = load_model(result["folder"], raw=True), TEXT[-round(len(TEXT) / 10) :]
    surprises = []
    for start in range(0, len(stretch) - 1, 8):
        window = stretch[start : start + 9]
        chances = trained(window[:-1])[0].softmax(1).tolist()
        following = map(trained.classes.index, window[1:])
        surprises += [-math.log(row[at]) for row, at in zip(chances, following, strict=True)]
    assert result["test_perplexity"] == pytest.approx(math.exp(np.mean(surprises)), rel=1e-5)
    assert result["task"]["metrics"][0]["name"] == "perplexity"


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "PEPITA"])
def test_ignored_positions_teach_nothing_under_any_rule(tmp_path, mode):
    """Those after the last target, that is: earlier ones are its context."""
    np.savez(tmp_path / "d.npz", x=TOKENS, y=np.where(np.arange(5) < 3, TOKENS, -100))
    overrides = ("dataset=npz", f"dataset.path={tmp_path / 'd.npz'}", f"mode={mode}")
    settings = settings_for(*overrides, "model=transformer", "model.width=8", "model.depth=1")

    def gradients(padding, targets=None):
        loop = Loop(settings, assemble(settings, load_data(settings), torch.device("cpu")), print)
        batch = next(loop.batches.of_epoch(0))
        batch.inputs[:, 3:] = padding
        loop.step.gradients(batch._replace(targets=batch.targets.clamp(max=targets or 9)))
        found = [p.grad for p in loop.parts.model.parameters() if p.grad is not None]
        return torch.cat([gradient.flatten() for gradient in found])

    assert torch.allclose(gradients(0), gradients(5), atol=1e-7)
    assert not gradients(0, targets=-100).any()


def test_the_sizes_of_the_splits_are_printed(on_arrays):
    inputs = np.random.default_rng(0).random((120, 3))
    assert "Samples: train 90, val 10, test 20" in on_arrays(inputs, np.arange(120) % 2).out


def test_scores_at_positions_leave_out_the_ignored(on_arrays):
    targets = np.where(TOKENS < 2, -100, TOKENS - 2)
    result = on_arrays(TOKENS, targets, "model=gru", "model.width=4", "top_k=2").result
    counted = targets[:20] >= 0
    logits, labels = load_model(result["folder"])(torch.tensor(TOKENS[:20])), targets[:20][counted]
    chances = logits.detach().softmax(-1).numpy()[counted]
    assert result["test_loss"] == pytest.approx(metrics.log_loss(labels, chances), rel=1e-5)
    for k, key in ((1, "test_accuracy"), (2, "test_top2_accuracy")):
        assert result[key] == pytest.approx(
            100 * metrics.top_k_accuracy_score(labels, chances, k=k)
        )


@pytest.mark.parametrize(
    ("x", "model", "task"),
    [
        (TOKENS, "mlp", "regression"),
        (TOKENS, "lstm", "positions"),
        (TOKENS[..., None] / 2, "lstm", "positions"),
        (TOKENS[..., None] / 2, "gru", "positions"),
    ],
)
def test_the_model_says_whether_whole_numbers_are_classes(on_arrays, x, model, task):
    assert on_arrays(x, 2 * TOKENS + 1, f"model={model}").result["task"]["name"] == task


def test_losses_in_different_units_are_judged_by_r2(on_arrays):
    given = (X, X[:, 0] - 5, "-m", "model.hidden=[]", "lr=0.1", "optimizer=sgd", "mode=BP")
    given += ("loss={_target_:torch.nn.HuberLoss}",)
    outcome = on_arrays(*given, "+loss.delta=0.001,0.3,1")
    poor, _, good = sorted(outcome.results, key=lambda result: result["test_r2"])
    assert poor["test_loss"] < good["test_loss"]
    paper = outcome.folder / "paper.md"
    assert f"**{good['test_r2']:.3f}**" in paper.read_text()
    assert report.main([str(outcome.folder), "--value", "test_loss"]) == 0
    assert "**" not in paper.read_text()
    assert report.main([str(outcome.folder), "--tune", "loss.delta"]) == 0
    assert pd.read_csv(outcome.folder / "comparison.csv")["loss.delta"].tolist() == [1]

    outcome = on_arrays(*given, "+loss.delta=tag(log,interval(1e-5,1))", "search.trials=3")
    best = max(outcome.results, key=lambda result: result["val_r2"])
    assert best is not min(outcome.results, key=lambda result: result["val_loss"])
    chosen = pd.read_csv(outcome.folder / "comparison.csv")["loss.delta"].tolist()
    assert chosen == [best["config"]["loss"]["delta"]]


def test_several_labels(on_arrays):
    flags = X[:, :3] > 5
    result = on_arrays(X, flags, "dataset.task=multilabel", "model.hidden=[8]", "lr=0.02").result
    trained = load_model(result["folder"], raw=True)
    predicted, wanted = trained.predict(X[:20]), flags[:20]
    f1 = metrics.f1_score(wanted, predicted, average="micro")
    assert 50 < result["test_f1"] == pytest.approx(100 * f1)
    assert result["test_accuracy"] == pytest.approx(100 * metrics.accuracy_score(wanted, predicted))
    loss = F.binary_cross_entropy_with_logits(trained(X[:20]), torch.tensor(wanted).float())
    assert result["test_loss"] == pytest.approx(loss.item(), rel=1e-5)


def shaped():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Unflatten(1, (2, 2)))


@pytest.mark.parametrize(
    "model", ["model.hidden=[8]", f"model=custom model._target_={__name__}.shaped"]
)
@pytest.mark.parametrize("offset", [0, 1000])
def test_regression_to_any_shape(on_arrays, model, offset):
    amounts = (X - 5).reshape(-1, 2, 2) / 3 + offset
    outcome = on_arrays(X, amounts, *model.split(), "lr=0.03", "epochs=3")
    predicted = load_model(outcome.result["folder"], raw=True).predict(X[:20])
    assert predicted.shape == (20, 2, 2)
    r2 = metrics.r2_score(amounts[:20].reshape(20, 4), predicted.reshape(20, 4))
    assert outcome.result["test_r2"] == pytest.approx(r2, rel=1e-3)
    assert r2 > 0
    assert "worse than predicting the mean" not in outcome.err


def test_a_model_that_is_worse_than_the_mean_brings_a_warning(on_arrays):
    outcome = on_arrays(X, X[:, 0] + 1000, "model.hidden=[8]", "dataset.standardize=inputs")
    assert outcome.result["test_r2"] < 0
    assert "worse than predicting the mean" in outcome.err


def test_amounts_at_each_position(on_arrays):
    steps, early = (X[..., None] - 5) / 3, ("mode=DRTP", "mode.update_in_forward=true")
    sums = steps.cumsum(1)[..., 0]
    result = on_arrays(steps, sums, "dataset.task=positions", "model=gru", *early).result
    predicted = load_model(result["folder"], raw=True).predict(steps[:20])
    assert result["test_r2"] == pytest.approx(metrics.r2_score(sums[:20], predicted[..., 0]), 1e-4)


def test_a_table_predicts_in_its_own_units(fa_run, tmp_path):
    table = pd.DataFrame({"x": X[:, 0], "flag": X[:, 1] > 5})
    table["Price"] = 1000 + 50 * table.x + 300 * table.flag
    table.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    own = "metric={_target_:sklearn.metrics.mean_absolute_error,name:mae,select:min}"
    table_of = ("dataset=csv", "dataset.path=t.csv", "dataset.target=price", "dataset.decimal=,")
    result = fa_run(*table_of, "model.hidden=[]", "lr=0.3", "epochs=25", own).result
    trained = load_model(result["folder"], raw=True)
    for raw in (table, tmp_path / "t.csv", table.to_dict("records")):
        assert trained.predict(raw)[:, 0] == pytest.approx(table.Price.to_numpy(), abs=20)
    assert trained.predict({"FLAG": None, "x": None}).shape == (1, 1)
    assert 0 < result["test_mae"] < 5
    assert result["val_mae"] == min(r["val/mae"] for r in read_metrics(result) if "lr" in r)
    assert result["test_mae"] > 20 * result["test_loss"] ** 0.5


@pytest.fixture
def on_codes(fa_run, tmp_path):
    """The target follows a postcode, in an order that no line through the numbers can fit."""
    codes = np.resize(["08001", "01204", "03011"], len(X))
    table = pd.DataFrame({"x": X[:, 0], "zip": codes, "y": 7.5 * (codes == "03011")})
    table.to_csv(tmp_path / "t.csv", index=False)
    data = ("dataset=csv", "dataset.path=t.csv", "dataset.target=y", "dataset.task=regression")
    return lambda *more, **options: fa_run(*data, "model.hidden=[]", "lr=0.1", *more, **options)


def test_numbers_can_be_categories_however_pandas_reads_them(on_codes):
    outcome = on_codes("dataset.categories=[ZIP]", "epochs=15")
    assert outcome.result["test_r2"] > 0.99 > 0.5 > on_codes("epochs=15").result["test_r2"]
    trained = load_model(outcome.folder, raw=True)
    with warnings.catch_warnings(action="error"):
        for code in ("03011", 3011, 3011.0):
            assert trained.encode({"x": 5, "zip": code})[0, 1:].tolist() == [0, 1, 0]
    assert "'y' is a target" in on_codes("dataset.categories=[y]").err


@pytest.mark.parametrize("line", [",,", "3.5,,", "x,zip,y"])
def test_predictions_line_up_with_a_file_or_are_refused(on_codes, tmp_path, line):
    trained, path = load_model(on_codes().folder, raw=True), tmp_path / "new.csv"
    rows = ["x,zip,y", *(f"{number},8001,0" for number in range(12))]
    path.write_text("\n\n".join([*rows, line]))
    assert len(trained.predict(path)) == 12
    path.write_text("\n".join([*rows[:3], line, *rows[3:]]))
    with pytest.raises(SetupError, match=r"\(4\), so predictions would not line up"):
        trained.predict(path)
    path.write_text("\n".join([*rows, "about 3,8001,0"]))
    with pytest.raises(SetupError, match="line 14 has 'about 3'"):
        trained.predict(path)


@pytest.mark.parametrize(
    ("scaling", "end"), [("true", " of standardised targets."), ("inputs", ".")]
)
def test_the_caption_says_what_a_regressions_loss_is(on_codes, scaling, end):
    caption = (on_codes(f"dataset.standardize={scaling}").folder / "paper.md").read_text("utf-8")
    assert f"loss is the mean squared error{end}" in caption


def test_a_category_is_known_in_any_letter_case_and_a_new_one_is_named(fa_run, tmp_path):
    table = pd.DataFrame({"x": X[:, 0], "town": np.where(X[:, 1] > 5, "Old Town", "Harbour")})
    table.assign(y=X[:, 1]).to_csv(tmp_path / "t.csv", index=False)
    outcome = fa_run("dataset=csv", "dataset.path=t.csv", "dataset.target=y", "epochs=1")
    encode = load_model(outcome.folder, raw=True).encode  # the output_dir stands for its one run
    with warnings.catch_warnings(action="error"):
        typed, clean = encode({"x": [1, 1], "town": ["OLD TOWN", "Old Town"]})
    assert typed.tolist() == clean.tolist()
    assert clean[1:].tolist() == [0, 1]
    with pytest.warns(UserWarning, match="In town, .* 'Old Twon'.* knows 'Harbour', 'Old Town'"):
        assert not encode({"x": 1, "town": "Old Twon"})[0, 1:].any()


def test_images_are_predicted_from_files_and_arrays(fa_run, tmp_path):
    pixels = RANDOM.integers(0, 100, (20, 6, 4, 3), dtype=np.uint8)
    paths = [tmp_path / "p" / ["dark", "light"][n % 2] / f"{n}.png" for n in range(20)]
    pixels[1::2] += 150
    for path, image in zip(paths, pixels, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    result = fa_run(
        "dataset=folder", "dataset.path=p", "model=mlp", "val_fraction=0", "epochs=9"
    ).result
    trained = load_model(result["folder"], raw=True)
    assert result["test_accuracy"] == 100
    for raw in (paths, list(map(Image.open, paths)), pixels, pixels.transpose(0, 3, 1, 2)):
        assert trained.predict(raw).tolist() == ["dark", "light"] * 10
        assert abs(trained.encode(raw).std() - 1) < 0.1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=mlp", "model=transformer"),
        ("loss=mse", "does not suit"),
        ("top_k=99", "top_k=99"),
        ("model.norm=batch", "model.norm"),
        ("dataset.task=regression", "task"),
    ],
)
def test_what_has_no_meaning_for_text(fa_run, tmp_path, overrides, message):
    (tmp_path / "t.txt").write_text(TEXT)
    assert message in fa_run.error("dataset=text", "dataset.path=t.txt", overrides)


def test_a_rule_follows_a_users_loss_and_names_what_it_cannot_read(fa_run):
    shared = ("mode=DRTP", "model.hidden=[8]", "optimizer=sgd", "batch_size=1294")  # one step
    summed = "loss={_target_:torch.nn.CrossEntropyLoss,reduction:sum}"
    own, plain = fa_run(*shared, summed, "lr=0.001"), fa_run(*shared, "lr=1.294")
    torch.testing.assert_close(own.weights, plain.weights)
    hinge = (*shared, "loss={_target_:torch.nn.MultiMarginLoss}")
    assert fa_run(*hinge).status == 0  # a loss that cannot be read has to be a mean
    assert "+preconditioner.loss=ce" in fa_run(*hinge, "preconditioner=kfac").err
    assert fa_run(*hinge, "preconditioner=kfac", "+preconditioner.loss=ce").status == 0
