import numpy as np
import pytest
import torch
from loops import loop_on

from fa_runner.rules.feedback import Distribution

CLASSES = ("dataset=npz", "dataset.task=classification")
ROWS = np.random.default_rng(0).random((5000, 2), dtype=np.float32)


def test_evaluation_batches_are_sized_by_the_widest_layer(tmp_path):
    np.savez(tmp_path / "d.npz", x=ROWS, y=ROWS[:, 0] > 0.5)
    overrides = ("dataset=npz", f"dataset.path={tmp_path / 'd.npz'}", "model.hidden=[2048]")
    loop, seen = loop_on(torch.device("cpu"), *overrides), []
    loop.parts.model.fc1.register_forward_hook(lambda _, args, output: seen.append(output.shape))
    loop.measures.scores(loop.splits)
    assert (sum(shape[0] for shape in seen), max(seen).numel()) == (1000 + 400, 2**19)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("mode=F3", "(F3's stored errors 27 MB"),
        ("mode=WM mode.mirror_samples=1000000000", "(the noise of mode.mirror_samples"),
        ("batch_size=3000 model.hidden=[1000,4]", "(the activations of batch_size samples"),
        ("mode=BP model.hidden=[2000]", "(the weights"),
        ("limits.memory_mb=0.1", "d.npz needs about"),
    ],
)
def test_what_cannot_fit_is_refused_by_name(fa_run, tmp_path, overrides, cause):
    np.savez(tmp_path / "d.npz", x=ROWS, y=np.arange(5000) % 1000)
    given = {"dataset.path": "d.npz", "model.hidden": "[4,4]", "limits.memory_mb": 20}
    given |= dict(override.split("=") for override in overrides.split())
    message = fa_run.error(*CLASSES, *(f"{key}={value}" for key, value in given.items()))
    assert cause in message
    assert "limits.memory_mb" in message


@pytest.mark.parametrize("mode", ["DFA", "DKP"])
def test_feedback_is_refused_before_it_is_drawn(fa_run, tmp_path, monkeypatch, mode):
    np.savez(tmp_path / "d.npz", x=ROWS, y=np.arange(5000) % 1000)
    drawn, draw = [], Distribution.draw
    monkeypatch.setattr(Distribution, "draw", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    sizes = ("model.hidden=[4000,4]", "limits.memory_mb=20", f"mode={mode}")
    assert "(the feedback" in fa_run.error(*CLASSES, "dataset.path=d.npz", *sizes)
    assert [matrix.is_meta for matrix in drawn] == [True, True]
