"""`fa-probe`, against NumPy and scikit-learn on activities that are taken by hand."""

import json

import numpy as np
import pytest
import torch
from loops import settings_for
from sklearn.linear_model import RidgeClassifierCV
from sklearn.preprocessing import StandardScaler

import fa_runner
from fa_runner.cli.probe import main
from fa_runner.training.setup.data import load_data


def probed(outcome):
    assert main([str(outcome.folder)]) == 0
    return {
        r["mode"]: json.loads((r["folder"] / "probes.json").read_text()) for r in outcome.results
    }


def test_each_figure_equals_its_formula(fa_run):
    net = ("model.hidden=[12,12]", "model.activation=relu", "lr=0.1", "epochs=3")
    outcome = fa_run("-m", "mode=BP,DFA,shallow", *net, figures=False)
    found, splits = probed(outcome), load_data(settings_for()).split(0, torch.device("cpu"))
    (x, y), (test_x, test_y) = (split.head(9999) for split in (splits.train, splits.test))
    models = {r["mode"]: fa_runner.load_model(r["folder"]) for r in outcome.results}

    def activity(mode, inputs):
        return torch.nn.Sequential(*list(models[mode])[:5])(inputs).detach().double().numpy()

    h, held_out, other = activity("DFA", x), activity("DFA", test_x), activity("BP", test_x)
    scaler = StandardScaler().fit(h)
    ridge = RidgeClassifierCV(np.logspace(-1, 5, 7)).fit(scaler.transform(h), y)
    values = np.linalg.svd(held_out - held_out.mean(0), compute_uv=False)
    shares = (values / values.sum())[values > 0]
    centring = np.eye(len(test_y)) - 1 / len(test_y)
    k, m = (centring @ rows @ rows.T @ centring for rows in (held_out, other))
    expected = {
        "score": 100 * ridge.score(scaler.transform(held_out), test_y),
        "rank": np.exp(-(shares * np.log(shares)).sum()),
        "dead": (held_out.max(0) == 0).mean(),
        "cka": (k * m).sum() / np.linalg.norm(k) / np.linalg.norm(m),
    }
    assert expected["dead"] > 0
    assert found["DFA"]["act2"] == pytest.approx(expected, rel=1e-4)
    assert [taps["cka"] for taps in found["BP"].values()] == pytest.approx([1, 1])
    assert (outcome.folder / "figures" / "probes.pdf").exists()


@pytest.mark.parametrize(
    ("overrides", "taps"),
    [
        ("mode=FF model.hidden=[9,9] mode.weight_bits=4", ["act1", "act2"]),
        ("model=resnet20 model.depth=8 model.width=2", ["act", "block1", "block2", "block3"]),
        ("dataset=synth_regression subset=50 model.hidden=[9]", ["act1"]),
        ("dataset=text dataset.path=t.txt model=gru model.width=4", ["embed", "gru1"]),
    ],
)
def test_other_models_and_tasks_are_probed_without_a_backprop_run(
    fa_run, tmp_path, monkeypatch, overrides, taps
):
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    (tmp_path / "t.txt").write_text("the quick brown fox jumps over the lazy dog. " * 30)
    (found,) = probed(fa_run(*overrides.split())).values()
    assert len(found) == len(taps) and next(iter(found)) == taps[0]
    assert all(tap["cka"] is None and tap["rank"] > 1 and tap["score"] for tap in found.values())


def test_a_run_whose_data_has_changed_is_named_and_left(fa_run, tmp_path, capsys):
    from fa_runner.training.setup.data import _load

    np.savez("d.npz", x=np.random.default_rng(0).random((40, 3)), y=np.arange(40) % 2)
    outcome = fa_run("dataset=npz", "dataset.path=d.npz", "model.hidden=[4]")
    np.savez("d.npz", x=np.random.default_rng(1).random((40, 3)), y=np.arange(40) % 2)
    _load.cache_clear()
    assert main([str(outcome.folder)]) == 1
    assert "not probed: The data has changed" in capsys.readouterr().err
    assert not list(outcome.folder.rglob("probes.json"))
