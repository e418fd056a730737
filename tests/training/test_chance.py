"""The levels of chance against real guessers, and the marks of real runs."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from fa_runner.cli import report
from fa_runner.store.runs import read_result
from fa_runner.training.chance import accuracy_level

UNTRAINED = "1e-30"
SMALL = ("dataset=npz", "dataset.path=data.npz", "alignment.every=0", "batch_size=32", "epochs=4")


@pytest.mark.parametrize("counts", [[36] * 10, [190, 10], [60, 40], [500, 300, 150, 50]])
def test_a_guesser_seldom_passes_the_level_and_the_best_comes_close(counts):
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(counts)), counts)
    shares = np.array(counts) / len(labels)
    lucky = []
    for mixing in (0, 0.01, 0.1, 0.5, 1):
        rates = mixing * shares + (1 - mixing) * np.eye(len(counts))[0]
        guesses = random.choice(len(counts), (2000, len(labels)), p=rates)
        lucky.append(np.quantile(100 * (guesses == labels).mean(1), 0.99))
    assert accuracy_level(torch.tensor(counts).double()) == pytest.approx(max(lucky), abs=1)


def write(task):
    random = np.random.default_rng(0)
    x = random.normal(size=(900, 6)).astype("float32")
    if task == "positions":
        x = random.choice(6, (900, 5), p=[0.5, 0.1, 0.1, 0.1, 0.1, 0.1])
    y = {
        "imbalanced": (x[:, 0] > 1.1).astype(int),
        "labels": (x[:, :3] > [-0.5, 0.5, 1]).astype(int),
        "amounts": 100 + 7.5 * x[:, :2],
        "positions": (x + 1) % 6,
    }[task]
    np.savez("data.npz", x_train=x[:600], y_train=y[:600], x_test=x[600:], y_test=y[600:])
    return y[:600], y[600:]


@pytest.mark.parametrize("task", ["imbalanced", "labels", "amounts", "positions"])
def test_an_untrained_run_is_at_chance_and_a_trained_one_is_not(fa_run, task):
    train, test = write(task)
    model = ("model=gru", "model.width=8") if task == "positions" else ("model.hidden=[16]",)
    sweep = ("-m", "mode=BP", f"lr={UNTRAINED},0.03", "tune=[]", "val_fraction=0")
    outcome = fa_run(*sweep, *SMALL, *model)
    assert [row["remarks"] for row in outcome.table] == ["at chance, weights unmoved", ""]
    chance = outcome.results[0]["chance"]
    levels = chance["levels"]
    if task == "imbalanced":
        share = train.mean()
        assert 0 < levels["accuracy"] - 100 * (1 - test.mean()) < 1
        entropy = -share * np.log(share) - (1 - share) * np.log(1 - share)
        assert chance["train_loss"] == pytest.approx(entropy)
    elif task == "labels":
        constants = (np.tile(np.arange(3) < k, (300, 1)) for k in (1, 2, 3))
        best = max(100 * f1_score(test, guess, average="micro") for guess in constants)
        assert 0 < levels["f1"] - best < 7
    elif task == "amounts":
        assert levels["r2"] == pytest.approx(2.33**2 / 300, rel=0.05)
        assert levels["loss"] == pytest.approx((test.var(0) / train.var(0)).mean(), rel=0.03)
    else:
        shares = np.bincount(train.flatten()) / train.size
        assert 0.94 < levels["perplexity"] / np.exp(-np.log(shares[test]).mean()) < 1


def test_the_level_of_a_users_auc_is_that_of_mann_and_whitney(fa_run):
    _, test = write("imbalanced")
    metric = "metric={_target_:sklearn.metrics.roc_auc_score,select:max}"
    result = fa_run(*SMALL, "model.hidden=[8]", metric).result
    deviation = np.sqrt((len(test) + 1) / (12 * test.sum() * (1 - test).sum()))
    level = result["chance"]["levels"]["roc_auc_score"]
    assert 0.5 + deviation < level < 0.5 + 3 * deviation


def particular(output, targets):
    assert output.max() > 0, "these are no logits of my model"
    return 1.0


def test_a_metric_that_refuses_guesses_does_not_fail_the_run(fa_run):
    result = fa_run(
        "model.hidden=[8]", f"metric={{_target_:{__name__}.particular,select:max}}"
    ).result
    assert list(result["chance"]["levels"]) == ["accuracy"]


def test_a_run_of_format_2_on_our_data_is_marked_as_a_new_one_is(fa_run, monkeypatch):
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    outcome = fa_run("model.hidden=[8]", f"lr={UNTRAINED}")
    new = outcome.result
    old = {k: v for k, v in new.items() if k not in ("chance", "moved", "freezes_after", "folder")}
    (new["folder"] / "result.json").write_text(json.dumps(old | {"format": 2}))
    migrated = read_result(new["folder"])["chance"]
    for key, value in new["chance"].items():
        assert migrated[key] == pytest.approx(value, rel=1e-3)
    assert report.main([str(outcome.folder)]) == 0
    assert outcome.table[0]["remarks"] == "at chance"
