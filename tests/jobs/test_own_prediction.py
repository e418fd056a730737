"""A loaded model predicts as its run was scored, under a rule with a prediction of its own."""

import pytest
import torch
from commands import read_checkpoint
from loops import settings_for
from nets import assert_same
from release.released_c5607d0 import HERE
from torch.nn import functional as F

import fa_runner
from fa_runner.training.setup.data import load_data

RUN = ("--config-dir", str(HERE / "conf"), "mode=fromHead", "model.hidden=[16]")


@pytest.fixture
def result(fa_run):
    result = fa_run(
        *RUN, "epochs=6", "lr=0.03", "scheduler=multistep", "scheduler.gamma=1e3"
    ).result
    assert result["best_epoch"] < 6  # so that the heads have moved on since
    return result


def test_the_loaded_model_has_the_reported_score(result, fa_run):
    test = load_data(settings_for()).split(0, torch.device("cpu")).test
    x, y = test.head(len(test))
    model = fa_runner.load_model(result["folder"])
    assert F.cross_entropy(model(x), y).item() == pytest.approx(result["test_loss"], rel=1e-5)
    assert_same(model.state_dict(), read_checkpoint(result)["best_model"], 0)
    evaluated = fa_run(*RUN, "epochs=0", f"init_from={result['folder']}").result
    assert evaluated["test_loss"] == pytest.approx(result["test_loss"], rel=1e-5)


def test_a_checkpoint_without_the_best_epochs_heads_gives_its_weights_and_no_prediction(result):
    checkpoint = read_checkpoint(result)
    checkpoint["best_rule"] = None
    torch.save(checkpoint, result["folder"] / "checkpoint.pt")
    model, x = fa_runner.load_model(result["folder"]), torch.zeros(2, 1, 8, 8)
    with pytest.raises(fa_runner.SetupError, match="only for the last epoch"):
        model(x)
    fa_runner.attach(model, "DFA", example=x)
    assert model(x).shape == (2, 10)
