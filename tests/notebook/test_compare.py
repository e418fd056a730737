"""`fa_runner.compare` and `fa_runner.read`, against the same `fa-run` command."""

import copy
import enum
import functools
import gc
import os
import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import numpy as np
import pandas as pd
import pytest
import torch
from commands import read_results
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import TensorDataset

import fa_runner
from fa_runner.errors import SetupError, pasteable
from fa_runner.jobs.code_digest import digest_of_all
from fa_runner.jobs.object_digest import ObjectDigest
from fa_runner.notebook.advice import reworded

_draws = torch.Generator().manual_seed(0)
X = 5 + 3 * torch.randn(120, 4, generator=_draws)
Y = (X[:, 0] > X[:, 1]).long()
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": ["u", "v", None] * 40, "${y}, z": Y})
CELL = """
from torch import nn
import fa_runner

WIDTH = 8

def make_net(outputs):
    return nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))

class Mine(fa_runner.DirectRule):
    def __init__(self, *, limit=0.25, gain=2.0, **options):
        super().__init__(gain=gain, **options)
        self.limit = limit

    def source(self, error, batch):
        return error.clamp(-self.limit * batch.weights, self.limit * batch.weights)
"""


def executed(cell=CELL):
    scope = {"__name__": "__main__"}
    exec(cell, scope)
    return scope["make_net"], scope["Mine"]


@pytest.fixture
def compare(fa_run, monkeypatch):
    """In fa_run's folder, and as quick."""
    monkeypatch.setattr("fa_runner.report.publish.charts", lambda comparison: [])
    quick = {"dataset": (X, Y), "lr": 0.01, "epochs": 1, "device": "cpu", "output_dir": "out"}

    def call(modes="DFA", **given):
        return fa_runner.compare(modes, **(quick | {"wandb": {"mode": "disabled"}} | given))

    return call


def assert_same_run(found, result):
    (row,) = found.runs.itertuples()
    assert (row.run, row.test_loss) == (result["folder"].name, result["test_loss"])


def test_tensors_give_the_run_of_an_archive_and_are_not_saved(compare, fa_run):
    before = X.clone()
    np.savez("a.npz", x=X, y=Y)
    assert_same_run(compare(), fa_run("dataset=npz", "dataset.path=a.npz", "lr=0.01").result)
    assert torch.equal(X, before)
    assert not list(Path("out").rglob("*.npz"))


def test_splits_of_arrays_have_the_checks_of_an_archive(compare):
    with pytest.raises(SetupError, match="120 of 120 training samples have a copy"):
        compare(dataset={"train": (X, Y), "test": (X, Y)})
    with pytest.raises(SetupError, match="the arrays: x_train has 120 samples, but y_train has 9"):
        compare(dataset=(X, Y[:9]))


def test_frames_give_the_run_of_their_files(compare, fa_run):
    named = FRAME.rename(columns={"${y}, z": "y"})
    splits = {"train": named[:90], "test": named[90:]}
    for split, frame in splits.items():
        frame.to_csv(f"{split}.csv", index=False)
    files = ("dataset=csv", "dataset.path=train.csv", "dataset.test_path=test.csv")
    result = fa_run(*files, "dataset.target=y", "lr=0.01").result
    assert_same_run(compare(dataset=splits, target="y"), result)
    pairs = {split: (frame.drop(columns="y"), frame.y) for split, frame in splits.items()}
    assert_same_run(compare(dataset=pairs), result)


def test_data_goes_by_its_name_and_never_by_its_path(compare):
    def shown(found):
        files = [it.read_text("utf-8") for it in Path("out").glob("*.*")]
        frames = [it.to_csv() for it in (found.table, found.runs.drop(columns="folder"))]
        return " ".join([repr(found), *files, *frames])

    frames = {"dataset": FRAME, "target": "${y}, z"}
    compare(**frames)
    unnamed = compare(**frames | {"dataset": FRAME[:100]})
    assert unnamed.table.dataset.str.fullmatch(r"frame \(\w{6}\)").all()
    assert not re.search(r"memory(>|&gt;)|\w{16}/frame", shown(unnamed))
    compare(**frames, data_name="Red wine")
    named = compare(**frames | {"dataset": FRAME[:100]}, data_name="${white}")
    assert list(named.runs.run) == list(unnamed.runs.run)
    assert set(named.table.dataset) == set(named.runs.dataset) == {"Red wine", "${white}"}
    assert "Red wine: " in named.caption
    assert "Red wine" in Path("out/paper.md").read_text("utf-8").splitlines()[0]
    assert any("Red wine" in panel.title for panel in named.figures["curves"]._chart.panels)


@pytest.mark.parametrize(
    ("dataset", "name", "shown"),
    [
        ((X, Y), "2024", "2024"),
        (TensorDataset(X, Y), "my cars", "my_cars"),
        (TensorDataset(X, Y), "2024", "data_2024"),
    ],
)
def test_arrays_and_datasets_take_a_name(compare, dataset, name, shown):
    found = compare(dataset=dataset, data_name=name)
    assert list(found.table.dataset) == [shown]
    assert found.caption.startswith(f"{shown}, ")


def test_a_narrow_terminal_names_the_data_and_not_its_target(compare, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    compare(dataset=FRAME, target="a", data_name="cars")
    compare(dataset=FRAME[:100], target="b", data_name="boats")
    assert re.search(r"DFA +boats ", capsys.readouterr().out)


def test_a_columns_name_stays_text_and_the_loaded_model_takes_a_frame(compare):
    (folder,) = compare(dataset=FRAME, target="${y}, z").runs.folder
    assert len(fa_runner.load_model(folder, raw=True).predict(FRAME)) == len(FRAME)


@pytest.mark.zoo
def test_own_code_scores_as_it_does_from_files(compare, fa_run, monkeypatch):
    Path("conf/mode").mkdir(parents=True)
    Path("conf/mode/Mine.yaml").write_text("_target_: from_cell.Mine\nlimit: 0.1\ngain: 2.0")
    data = "import torch\ndata = lambda: torch.utils.data.TensorDataset(*torch.load('a.pt'))"
    Path("conf/from_cell.py").write_text(CELL + data)
    torch.save([X, Y], "a.pt")
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = ["model=custom", "model._target_=from_cell.make_net", "mode=Mine", "lr=0.01"]
    own += ["dataset=custom", "dataset._target_=from_cell.data"]
    result = fa_run("--config-dir", "conf", *own).result
    make_net, rule = executed()
    given = {"model": make_net, "dataset": TensorDataset(X, Y), "settings": {"mode.limit": 0.1}}
    runs = compare(["BP", rule], **given).runs.set_index("mode")
    assert runs.test_loss["Mine"] == result["test_loss"] != runs.test_loss["BP"]


def test_only_an_edit_makes_new_runs(compare, capsys):
    def new_runs(cell, **given):
        make_net, rule = executed(cell)
        before = {result["folder"] for result in read_results("out")}
        compare(["BP", rule], model=make_net, **given)
        return [it["mode"] for it in read_results("out") if it["folder"] not in before]

    assert new_runs(CELL) == ["BP", "Mine"]
    assert new_runs(CELL) == []
    assert capsys.readouterr().out.count("Skipped 2 of 2 runs as already done.") == 1
    assert new_runs(CELL.replace("-self.limit", "-2 * self.limit")) == ["Mine"]
    assert new_runs(CELL.replace("self.limit = limit", "self.limit = limit / 2")) == ["Mine"]
    assert new_runs(CELL.replace("WIDTH = 8", "WIDTH = 9")) == ["BP", "Mine"]


def test_edited_data_makes_a_new_run(compare):
    inputs = X.clone()
    for count in (1, 2):
        inputs[0, 0] += 1
        assert len(compare(dataset=(inputs, Y)).runs) == count
    for count in (3, 4):
        inputs[0, 0] += 1
        np.savez("a.npz", x=inputs, y=Y)
        assert len(compare(dataset="npz", settings={"dataset.path": Path("a.npz")}).runs) == count


def test_an_edited_random_transform_makes_a_new_run(compare):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            inputs, target = super().__getitem__(index)
            return self.transform(inputs), target

    def splits(size):
        train, test = Noisy(X[:90], Y[:90]), Noisy(X[90:], Y[90:])
        train.transform = lambda inputs: inputs + size * torch.randn(4)
        test.transform = lambda inputs: inputs
        return train, test

    assert [len(compare(dataset=splits(size)).runs) for size in (1, 1, 2)] == [1, 1, 2]


def test_an_interrupted_call_resumes(compare, monkeypatch, capsys):
    from fa_runner.jobs.job import Job

    given = {"model": executed()[0], "epochs": 3, "checkpoint_seconds": 0}
    whole = compare(**given, output_dir="whole")
    save = Job.save

    def save_and_stop(job, loop, state):
        save(job, loop, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Job, "save", save_and_stop)
        compare(**given)
    assert compare(**given).runs.test_loss[0] == whole.runs.test_loss[0]
    assert "resuming after" in capsys.readouterr().out


def test_the_result_has_the_files_rows_and_read_gives_it_again(compare):
    def build(outputs, width):
        return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, outputs))

    build.pure = True
    wide = {"model.width": 5}
    found = compare(["BP", fa_runner.rules.DFA], model=build, seeds=2, stack=2, settings=wide)
    assert list(found.runs.stacked) == [2] * 4
    written = pd.read_csv("out/comparison.csv").fillna({"remarks": ""})
    pd.testing.assert_frame_equal(found.table, written, check_dtype=False)
    assert list(found.table["mode"]) == ["BP", "DFA"]
    assert set(found.history.run) == set(found.runs.run)
    assert found.history["test/loss"].max() > 0
    again = fa_runner.read("out")
    assert again._repr_html_() == found._repr_html_()
    assert found.caption in repr(found)
    again.figures["curves"].save("curves.pdf")
    assert Path("curves.pdf").read_bytes().startswith(b"%PDF")


def test_a_users_text_stays_text_in_the_table(compare):
    found = compare(dataset=FRAME.rename(columns={"${y}, z": "<b>"}), target="<b>")
    assert "<b>" not in found._repr_html_()
    assert "&lt;b&gt;" in found._repr_html_()


def test_a_function_is_a_loss_and_a_list_is_swept(compare):
    def doubled(outputs, targets):
        return 2 * nn.functional.cross_entropy(outputs, targets)

    model = functools.partial(lambda width: nn.Linear(4, width), width=2)
    swept = {"lr": np.array([0.1, 0.01]), "settings": {"optimizer.eps": "choice(0.5,0.25)"}}
    runs = compare("BP", model=model, loss=doubled, **swept).runs
    assert sorted(runs.lr) == [0.01, 0.01, 0.1, 0.1]
    assert set(runs.status) == {"finished"}


@pytest.mark.parametrize(("parent", "given"), [("KP", {}), ("DKP", {"optimizer": "sgd"})])
def test_a_subclass_has_its_parents_optimizer_and_decay(compare, parent, given):
    class Child(getattr(fa_runner.rules, parent)):
        pass

    runs = compare([parent, Child], settings={"model.hidden": [8]}, **given).runs
    assert len(runs) == 2
    assert runs["config.optimizer.weight_decay"].min() > 0
    assert runs.test_loss.nunique() == 1


class Squash(enum.Enum):
    SOFT = nn.Tanh
    HARD = nn.ReLU


def test_stating_a_default_makes_no_new_run_and_options_keep_their_types(compare):
    def build(outputs=9, width=3, sizes=(4,), squash=Squash.SOFT):
        layers = nn.Linear(*(sizes + (width,))), squash.value(), nn.Linear(width, outputs)  # noqa: RUF005
        return nn.Sequential(*layers)

    class Mine(fa_runner.rules.DFA):
        def __init__(self, *, bounds=(0, 1), squash=Squash.SOFT, **options):
            super().__init__(**options)
            assert (type(bounds), type(squash)) == (tuple, Squash)

    stated = {"model.width": 3, "model.sizes": (4,), "model.squash": Squash.SOFT}
    stated |= {"mode.bounds": (0, 1), "mode.squash": Squash.SOFT}
    assert len(compare(Mine, model=build).runs) == 1
    assert len(compare(Mine, model=build, settings=stated).runs) == 1
    runs = compare(Mine, model=build, settings={"model.squash": Squash.HARD}).runs
    folder = runs.set_index("config.model.squash").folder["HARD"]
    assert isinstance(fa_runner.load_model(folder, model=build)[1], nn.ReLU)
    with pytest.raises(SetupError, match=r"model\.width cannot take <Squash"):
        compare(Mine, model=build, settings={"model.width": Squash.HARD})


def test_a_lambdas_place_in_the_list_does_not_count(compare):
    models = [lambda: nn.Linear(4, 2), lambda: nn.Linear(4, 2, bias=False)]
    for listed in (models, models[::-1], models[1]):
        assert len(compare("BP", model=listed).runs) == 2


def test_an_undone_edit_gives_the_present_version(compare):
    for cell in (CELL, CELL.replace("Tanh", "ReLU"), CELL):
        found = compare("BP", model=executed(cell)[0])
    digest = ObjectDigest(executed()[0], "").text
    present = digest_of_all({"__notebook__.make_net": digest})
    assert any(note.endswith(f"The present one is {present[:6]}.") for note in found.notes)


def test_load_model_finds_the_unedited_builder_or_asks_for_it(compare, monkeypatch):
    make_net, rule = executed()
    edited, _ = executed(CELL.replace("Tanh", "ReLU"))
    (row,) = compare(rule, model=make_net).runs.itertuples()
    for defined in (None, edited):
        monkeypatch.setattr("__main__.make_net", defined, raising=False)
        with pytest.raises(SetupError, match=r"'make_net'.*load_model\(folder, model=…\)"):
            fa_runner.load_model(row.folder)
    with pytest.warns(UserWarning, match="differs from the one that the run had"):
        fa_runner.load_model(row.folder, model=edited)
    passed = fa_runner.load_model(row.folder, model=make_net)
    stored = torch.load(Path(row.folder, "checkpoint.pt"))["best_model"]
    torch.testing.assert_close(passed.state_dict(), stored)
    monkeypatch.setattr("__main__.make_net", make_net)
    assert torch.equal(fa_runner.load_model(row.folder)(X), passed(X))


def test_load_model_needs_a_rule_that_predicts(compare):
    class MyFF(fa_runner.rules.FF):
        pass

    found = compare(["FF", MyFF], settings={"model.hidden": [8]})
    folders = found.runs.set_index("mode").folder
    with pytest.raises(SetupError, match="mode=…"):
        fa_runner.load_model(folders["MyFF"])
    own = fa_runner.load_model(folders["MyFF"], mode=MyFF, raw=True)
    assert torch.equal(own(X), fa_runner.load_model(folders["FF"], raw=True)(X))


def state_of_process():
    return {
        "places": (Path.cwd(), list(sys.path), dict(os.environ)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": torch.get_num_threads(),
        "flags": (torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled),
        "precision": (torch.get_float32_matmul_precision(), torch.get_default_dtype()),
        "denormals": sys.float_info.min / 2,
        "frozen": gc.get_freeze_count() > 0,
        "random": (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),
    }


@pytest.mark.parametrize("wandb", ["disabled", pytest.param("offline", marks=pytest.mark.zoo)])
def test_the_process_is_left_as_it_was(compare, doubles_by_default, tmp_path, wandb):
    (tmp_path / "mine.yaml").write_text("size: ${times:1}")
    OmegaConf.register_new_resolver("times", lambda value: "mine", replace=True)
    hydra.core.global_hydra.GlobalHydra.instance().clear()
    torch.set_flush_denormal(False)
    with hydra.initialize_config_dir(str(tmp_path), version_base=None), torch.no_grad():
        before = state_of_process()
        found = compare(threads=2, deterministic=wandb == "offline", wandb={"mode": wandb})
        assert state_of_process() == before
        assert hydra.compose("mine").size == "mine"
        assert not torch.is_grad_enabled()
    assert list(found.runs.status) == ["finished"]
    assert bool(list(Path("out").glob("wandb/offline-run-*"))) == (wandb == "offline")


def test_it_works_off_the_main_thread_and_never_forks(compare, monkeypatch):
    monkeypatch.setattr("fa_runner.jobs.stacks.LEAST_SAVED_STEPS", 1)
    monkeypatch.setattr(os, "fork", None)
    torch.set_num_threads(2)
    with ThreadPoolExecutor() as pool:
        found = pool.submit(compare, ["BP", "DFA"]).result()
    assert list(found.runs.status) == ["finished"] * 2


NET = nn.Linear(4, 2)
NORM = nn.BatchNorm1d(4, affine=False)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"model": NET}, "this is a module"),
        ({"model": lambda: NET}, "does not make weight anew"),
        ({"model": lambda: nn.Sequential(NET, nn.Linear(2, 2))}, r"does not make 0\.weight anew"),
        ({"model": functools.cache(lambda: nn.Linear(4, 2, device="cpu"))}, "anew"),
        ({"model": lambda: nn.Sequential(NORM, nn.Linear(4, 2))}, r"0\.running_mean anew"),
        ({"model": lambda: 1 / 0}, "ZeroDivisionError: division by zero$"),
        ({"modes": [fa_runner.rules.DFA()]}, "name or class"),
        ({"modes": []}, "empty"),
        ({"dataset": FRAME}, "needs target="),
        ({"dataset": X}, "not Tensor"),
        ({"dataset": {"test": (X, Y)}}, "needs 'train'"),
        ({"dataset": "data/a.csv"}, "takes no path"),
        ({"dataset": (FRAME[["a"]], FRAME.b[::-1])}, "differ in their index"),
        ({"dataset": "npz"}, r"add settings=\{'dataset.path': …\}"),
        ({"data_name": "a/b"}, "no dot or slash"),
        ({"data_name": " "}, "no dot or slash"),
        ({"data_name": "cars", "dataset": "digits"}, "for data in memory"),
        ({"settings": {"dataset.name": "cars"}}, "only relabel.*give data_name="),
        ({"settings": {"+model.name": "net"}}, "only relabel.*its function or class"),
        ({"seeds": 0}, "count of 1 or more"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"settings": {"epochs": 2}}, "epochs is given twice"),
        ({"settings": {"hydra.job.chdir": True}}, "no setting"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(compare, given, words):
    with pytest.raises(SetupError, match=words):
        compare(**given)
    assert not Path("out").exists()


def test_a_copy_of_a_module_leaves_it_untrained(compare):
    before = NET.weight.clone()
    assert compare("BP", model=lambda: copy.deepcopy(NET), dry_run=True).table.empty
    assert len(compare("BP", model=lambda: copy.deepcopy(NET)).runs) == 1
    assert torch.equal(NET.weight, before)


@pytest.mark.parametrize(
    ("typed", "in_python"),
    [
        ("Set dataset.header=false.", "Set settings={'dataset.header': False}."),
        ("Set dataset.group=id, or not.", "Set settings={'dataset.group': 'id'}, or not."),
        ("As 'mode.gain=interval(1,2)'.", "As settings={'mode.gain': 'interval(1,2)'}."),
        ("Use device=auto or cpu.", "Use device='auto' or cpu."),
        (pasteable("backprop", ["a.b", "0"]), "settings={'mode.backprop': ['a.b', '0']}"),
        (pasteable("layers", {"fc": "BP"}), "settings={'mode.layers': {'fc': 'BP'}}"),
    ],
)
def test_advice_is_in_pythons_terms(typed, in_python):
    assert reworded(typed) == in_python


def test_a_subclass_trains_as_it_builds_itself(compare):
    make_net, mine = executed()

    class Preset(mine):
        def __init__(self, **options):
            super().__init__(**{"limit": 0.01, **options})

    class Fixed(mine):
        def __init__(self, **options):
            super().__init__(limit=0.01, **options)

    class Seeded(fa_runner.rules.DFA):
        def __init__(self, **options):
            super().__init__(fan="out", **options)

    compare([mine, Preset, Fixed, Seeded], model=make_net, optimizer="sgd")
    compare(mine, model=make_net, optimizer="sgd", settings={"mode.limit": 0.01}, output_dir="b")
    results = {result["mode"]: result for result in read_results("out")}
    (wanted,) = (result["test_loss"] for result in read_results("b"))
    assert results["Preset"]["test_loss"] == results["Fixed"]["test_loss"] == wanted
    assert results["Mine"]["test_loss"] != wanted
    assert results["Seeded"]["config"]["mode"]["fan"] == "out"


@pytest.mark.parametrize("mode", ["DFA", fa_runner.rules.DFA])
def test_a_built_in_rule_that_was_edited_is_refused(compare, monkeypatch, mode):
    monkeypatch.setattr(fa_runner.rules.DFA, "source", lambda self, error, batch: -error)
    with pytest.raises(SetupError, match=r"DFA\.source has been replaced"):
        compare(mode)


def test_errors_name_the_remedy(compare):
    class Closed(fa_runner.rules.DFA):
        def __init__(self, size=1):
            super().__init__()

    with pytest.raises(SetupError, match=r"must take \*\*options"):
        compare(Closed)
    with pytest.raises(SetupError, match="Name the splits"):
        compare("BP", dataset=[TensorDataset(X, Y)] * 3)
    with pytest.raises(SetupError, match=r"'dataset\.layout': 'tokens'"):
        compare("BP", model=lambda: nn.Embedding(9, 2), dataset=(X.long().clamp(0, 8), Y))


def test_a_regression_has_no_columns_for_accuracy(compare):
    table = compare(dataset=FRAME, target="a").table
    assert table.filter(like="accuracy").columns.empty
    assert table.test_r2.notna().all()


def test_the_runs_behind_the_table_are_marked_and_a_winner_predicts(compare):
    found = compare(dataset=FRAME, target="a", lr=[0.01, 1e-6], seeds=2)
    winners = found.runs.query("in_table and mode == 'DFA'")
    assert len(found.runs) == 4
    assert sorted(winners.run) == found.table.runs[0].split()
    model = fa_runner.load_model(winners.folder.iloc[0], raw=True)
    assert model.predict(FRAME[:5]).shape == (5, 1)
    with pytest.raises(SetupError, match="trained on the column 'b', which this data lacks"):
        model.predict(FRAME.drop(columns="b"))


def test_only_a_run_that_goes_wrong_gets_a_line(compare, capsys):
    runs = compare("BP", lr=[0.01, 1e30], optimizer="sgd", batch_size=8).runs.set_index("status")
    printed = capsys.readouterr()
    assert f"{runs.run['diverged']}: diverged: " in printed.err
    assert "finished" not in printed.out
    assert runs.run["finished"] not in printed.out
