"""`fa-probe`, against NumPy and scikit-learn on activities that are taken by hand."""

import json
import shutil

import numpy as np
import pytest
import torch
from loops import settings_for
from sklearn.linear_model import RidgeClassifierCV
from sklearn.preprocessing import StandardScaler

import fa_runner
from fa_runner.cli.probe import main
from fa_runner.jobs.probes import linear_cka
from fa_runner.store.runs import Run
from fa_runner.training.setup.data import load_data


def probed(outcome):
    assert main([str(outcome.folder)]) == 0
    return {
        r["mode"]: json.loads((r["folder"] / "probes.json").read_text()) for r in outcome.results
    }


def unbiased_cka(first, second):
    """From the kernels without their diagonals, as Song et al. (2012) write it."""

    def hsic(a, b):
        k, m = (rows @ rows.T * (1 - np.eye(len(rows))) for rows in (a, b))
        n = len(k)
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    return hsic(first, second) / np.sqrt(hsic(first, first) * hsic(second, second))


def test_the_cka_of_a_few_unrelated_rows_is_zero_on_average():
    rows = torch.randn(20, 100).double() + 3
    shuffled = [rows[torch.randperm(20)] for _ in range(50)]
    found = [linear_cka(rows, other) for other in shuffled]
    assert found == pytest.approx([unbiased_cka(rows.numpy(), it.numpy()) for it in shuffled])
    assert abs(np.mean(found)) < 0.03
    assert np.isnan(linear_cka(rows[:3], rows[:3]))


def archive(name, train, test):
    x, y = np.random.default_rng(0).random((100, 3)), np.arange(100) % 2
    np.savez(name, x_train=x[train], y_train=y[train], x_test=x[test], y_test=y[test])
    return "dataset=npz", f"dataset.path={name}", "model.hidden=[4]", "val_fraction=0"


def test_a_probe_is_scored_on_the_runs_own_test_samples(fa_run, monkeypatch):
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    first = fa_run(*archive("a.npz", slice(0, 30), slice(90, 100)))
    words = archive("b.npz", slice(50, 100), slice(20, 50))
    second = fa_run(*words, f"init_from={first.folder}")
    assert "Left out: 10 of 30 test samples" in second.out
    shutil.rmtree(first.folder)
    assert probed(second)["DFA"]["act1"]["rows"] == 20

    part = fa_run("model.hidden=[4]", "subset=100")
    whole = fa_run("model.hidden=[4]", "seed=1", f"init_from={part.folder}")
    for outcome in (part, whole):
        rows = probed(outcome)["DFA"]["act1"]["rows"]
        assert rows == outcome.result["data"]["sizes"]["test"]


def test_a_probe_does_not_learn_from_copies_of_the_test_samples(fa_run, capsys):
    first = fa_run(*archive("a.npz", slice(0, 30), slice(90, 100)))
    words = archive("b.npz", slice(40, 80), slice(60, 90))
    evaluated = fa_run(*words, f"init_from={first.folder}", "epochs=0")
    assert main([str(evaluated.folder)]) == 1
    assert "copies or groups of its held-out samples" in capsys.readouterr().err


def test_probes_with_the_biased_cka_are_not_read(tmp_path):
    old = {"score": 90.0, "rank": 3.0, "dead": 0.0, "cka": 0.6}
    for found, is_read in ((old, False), (old | {"rows": 20}, True)):
        (tmp_path / "probes.json").write_text(json.dumps({"act1": found}))
        assert bool(Run(tmp_path, {}).probes) == is_read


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
    expected = {
        "score": 100 * ridge.score(scaler.transform(held_out), test_y),
        "rank": np.exp(-(shares * np.log(shares)).sum()),
        "dead": (held_out.max(0) == 0).mean(),
        "cka": unbiased_cka(held_out, other),
        "rows": len(test_y),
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
    (tmp_path / "t.txt").write_text("".join(f"{n} foxes jump. " for n in range(99)))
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
