"""Archives and torch data sets whose targets or names could be misread."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fa_runner import SetupError
from fa_runner.data import npz
from fa_runner.data.splits import Data
from fa_runner.data.torch_data import from_torch

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.random((40, 5)), np.arange(40) % 3
TOKENS = RANDOM.integers(0, 7, (40, 5))


@pytest.fixture
def load(tmp_path):
    def saved(options=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return npz(str(tmp_path / "data.npz"), **(options or {}))

    return saved


@pytest.fixture(params=["npz", "torch"])
def either(request, load):
    def read(x, y, **options):
        if request.param == "npz":
            return load(options, x=x, y=y)
        return from_torch(TensorDataset(torch.tensor(x), torch.tensor(y)), "mine", **options)

    return read


def contents(samples):
    return next(samples.read([torch.arange(len(samples))]))


def test_minus_one_is_a_class_only_if_that_is_clear(either):
    labels = np.where(np.arange(40) < 4, -1, Y)
    with pytest.raises(SetupError, match=r"dataset\.ignore_label=-1"):
        either(X, labels)
    inputs, targets = contents(either(X, labels, ignore_label=-1).train)
    assert np.allclose(inputs, X[4:])
    assert targets.tolist() == Y[4:].tolist()
    assert either(X, labels, task="classification").classes == ["-1", "0", "1", "2"]
    assert either(X, np.where(Y, 1, -1)).classes == ["-1", "1"]


@pytest.mark.parametrize(
    ("mark", "options"), [(-1, {"ignore_label": -1}), (-100, {}), (99, {"ignore_label": 99})]
)
def test_a_target_for_each_position(either, mark, options):
    source = either(TOKENS, np.where(TOKENS == 0, mark, TOKENS % 4), **options)
    inputs, targets = contents(source.train)
    assert (source.vocabulary, len(source.classes)) == (7, 4)
    assert np.array_equal(inputs, TOKENS)
    assert f"Ignored: {(TOKENS == 0).sum()} of 200 positions" in source.notes
    assert np.array_equal(targets, np.where(TOKENS == 0, -100, TOKENS % 4))


def test_steps_of_features_with_a_target_for_each(either):
    source = either(RANDOM.random((40, 5, 2)), TOKENS, model_reads=["sequence"])
    data = Data(source)
    assert (data.task, data.input_shape, data.vocabulary) == ("positions", (5, 2), None)


@pytest.mark.parametrize("x", [TOKENS, np.stack([X, X], -1)])
@pytest.mark.parametrize("y", [2 * TOKENS + 1, np.where(TOKENS < 3, -1, 1), TOKENS - 103])
def test_whole_numbers_for_each_position_are_amounts_unless_marked(either, x, y):
    source = either(x, y)
    assert source.classes is None
    assert source.train.digest() == either(x, y, task="regression").train.digest()
    assert np.array_equal(contents(source.train)[1], y)
    assert any("dataset.task=positions" in note for note in source.notes)
    if y.min() < 0:
        with pytest.raises(SetupError, match=r"dataset\.ignore_label=-"):
            either(x, y, task="positions")


def test_amounts_for_each_position(either):
    source = either(X[..., None], X, task="positions")
    data = Data(source)
    assert (data.task, data.outputs, data.target_shape) == ("regression", 1, (5, 1))
    assert np.allclose(contents(source.train)[1], X)


def test_a_sequence_that_is_cut_at_random_keeps_its_own_targets():
    class Cuts:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            tokens = (torch.randint(9, ()) + torch.arange(4)) % 9
            return tokens[:-1], tokens[1:]

    held_out = TensorDataset(torch.tensor(TOKENS[:, :3]), torch.tensor(TOKENS[:, 1:4]))
    splits = {"train": Cuts(), "val": held_out, "test": held_out}
    inputs, targets = contents(from_torch(splits, "mine", model_reads=["tokens"]).train)
    assert torch.equal(inputs[:, 1:], targets[:, :-1])


def test_rows_of_flags_are_labels(either):
    flags = (X > 0.5).astype(int)
    source = either(X, flags)
    assert (source.classes, either(X, flags, task="regression").classes) == (list("01234"), None)
    assert np.array_equal(contents(source.train)[1], flags)
    with pytest.raises(SetupError, match="a 0 or a 1"):
        either(X, flags * 2, task="multilabel")


def test_numbers_stored_as_text(load):
    with pytest.raises(SetupError, match="40 different numbers stored as text"):
        load(x=X, y=X[:, 0].astype(str))
    source = load({"task": "regression"}, x=X, y=X[:, 0].astype(str))
    assert np.allclose(source.train.targets[:, 0], X[:, 0])


def test_splits_on_different_scales(load):
    arrays = {"x_train": X, "y_train": Y, "x_test": X * 255, "y_test": Y}
    with pytest.raises(SetupError, match=r"x_test.*scales may differ"):
        load(**arrays)
    named = {split: [f"x_{split}", f"y_{split}"] for split in ("train", "test")}
    assert "scales may differ" in load({"splits": named}, **arrays).notes[0]


def test_other_names(load):
    assert len(load(trainX=X, trainY=Y, testX=X[:7], testY=Y[:7]).test) == 7
    assert len(load(image=X, label=Y).train) == 40
    assert load(x=X, y=Y, label=Y[:3], test_size=0.2).notes == [
        "Left out: the arrays label, test_size"
    ]
    with pytest.raises(SetupError, match=r"dataset\.splits"):
        load(a=X, b=Y)
    assert load({"splits": {"train": ["a", "b"]}}, a=X, b=Y).train.targets.tolist() == Y.tolist()


def test_keys_that_the_data_makes_idle(load):
    def idle(splits, val_fraction):
        arrays = {f"x_{split}": X + at / 10 for at, split in enumerate(splits)}
        source = load(**arrays, **{f"y_{split}": Y for split in splits})
        data = Data(source)
        return data.no_effect({"val_fraction": val_fraction})

    assert idle(["train"], 0.1) == set()
    assert idle(["train", "val", "test"], 0) == {"dataset.test_fraction"}
    assert idle(["train", "val", "test"], 0.1) == {"dataset.test_fraction", "val_fraction"}


def test_many_numbered_targets_are_classes_only_where_the_inputs_say_so(either):
    many = np.arange(80) % 12
    with pytest.raises(SetupError, match="from 0 to 11 could be classes or amounts"):
        either(RANDOM.random((80, 5)), many)
    assert len(either(RANDOM.random((80, 3, 6, 6)), many).classes) == 12
    assert either(RANDOM.random((80, 5)), many + 100).classes is None


def test_timestamps_and_large_amounts_are_scaled_without_losing_digits(either):
    seconds = RANDOM.uniform(0, 60, (40, 1))
    train = Data(either(1.7e9 + seconds, 3e9 - 2 * seconds)).split(0, torch.device("cpu")).train
    inputs, targets = train.head(40)
    expected = (seconds[train.rows] - seconds[train.rows].mean()) / seconds[train.rows].std()
    assert (inputs.dtype, targets.dtype) == (torch.float32, torch.float32)
    np.testing.assert_allclose(torch.cat([inputs, -targets], 1), expected.repeat(2, 1), atol=1e-5)
