"""Folders and archives as people really have them."""

import unicodedata

import numpy as np
import pytest
import torch
from nets import assert_same
from PIL import Image
from torch.utils.data import TensorDataset

from fa_runner import SetupError
from fa_runner.data import folder, npz, synth_regression
from fa_runner.data.holdout import Holdout
from fa_runner.data.splits import Data
from fa_runner.data.torch_data import from_torch
from fa_runner.data.transforms import Augmentation

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(0, 256, (30, 6, 5, 3), dtype=np.uint8)
Y = np.arange(30) % 3


def picture(path, level, mode="RGB", size=(8, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).convert(mode).save(path, "PNG")


def fill(root, splits=("train", "test"), classes=("cat", "dog")):
    for at, split in enumerate(splits):
        for label, name in enumerate(classes):
            for index in range(5):
                picture(root / split / name / f"{index}.png", 100 * label + index + 9 * at)
    return root


def test_an_untidy_folder_gives_the_clean_tensors(tmp_path):
    clean = folder(fill(tmp_path / "clean", classes=("café", "dog")), tmp_path)
    root = fill(tmp_path / "my pïctures (1)", ("Train", "val"), ("café", "dog"))
    (root / "val" / "café").rename(root / "val" / unicodedata.normalize("NFD", "café"))
    dogs = root / "Train" / "dog"
    (dogs / "0.png").rename(dogs / "0.PNG")
    picture(dogs / "1.png", 101, "L")
    picture(dogs / "2.png", 102, "RGBA")
    picture(dogs / "3.png", 103, size=(31, 17))
    Image.fromarray(np.full((6, 8), 104 * 257, np.uint16)).save(dogs / "4.png")
    for stray in (
        "dog/.DS_Store",
        "dog/._0.png",
        "dog/Thumbs.db",
        "notes.txt",
        ".git/a.png",
        "__MACOSX/b.png",
    ):
        (root / "Train" / stray).parent.mkdir(exist_ok=True)
        (root / "Train" / stray).write_text("junk")
    messy = folder(root, tmp_path)
    assert messy.classes == clean.classes
    assert (messy.train.digest(), messy.test.digest()) == (
        clean.train.digest(),
        clean.test.digest(),
    )
    assert clean.train.inputs[:, 0, 0, 0].tolist() == [*range(5), *range(100, 105)]


def test_an_unsplit_folder_may_have_a_class_called_train(tmp_path):
    source = folder(fill(tmp_path / "data", [""], ("boat", "train")), tmp_path)
    assert (source.classes, source.test) == (["boat", "train"], None)


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    root = fill(tmp_path / "data")
    first = folder(root, tmp_path).train.digest()
    with monkeypatch.context() as patch:
        patch.delattr("fa_runner.data.images.decode.normalised_pixels")
        assert folder(root, tmp_path).train.digest() == first
    picture(root / "train" / "cat" / "0.png", 77)
    assert folder(root, tmp_path).train.inputs[0, 0, 0, 0] == 77


def test_streaming_trains_exactly_as_memory_does(fa_run, tmp_path):
    root = fill(tmp_path / "é [a]=b, c")
    shared = (
        "dataset=folder",
        f"dataset.path={root}",
        "batch_size=4",
        "dataset.crop=1",
        "model.hidden=[4]",
    )
    assert_same(fa_run(*shared, "dataset.memory_limit_mb=0").weights, fa_run(*shared).weights, 0)


@pytest.mark.parametrize("memory_limit_mb", [0, 99])
def test_an_unreadable_image_is_named(fa_run, tmp_path, memory_limit_mb):
    broken = fill(tmp_path / "pictures") / "test" / "dog" / "3.png"
    broken.write_bytes(broken.read_bytes()[:45])
    outcome = fa_run(
        "dataset=folder", "dataset.path=pictures", f"dataset.memory_limit_mb={memory_limit_mb}"
    )
    assert outcome.status != 0
    assert f"Cannot read {broken}" in outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("test/bird/0.png", "bird is in the test set"),
        ("val/0.png", "val are in no folder of a training class"),
        ("training/cat/0.png", "Both"),
        ("holdout/cat/0.png", "looks like a split"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, extra, message):
    picture(fill(tmp_path / "data") / extra, 0)
    with pytest.raises(SetupError, match=message):
        folder(tmp_path / "data", tmp_path)


@pytest.fixture
def load(tmp_path):
    def saved(options=None, **changes):
        arrays = {"x_train": X, "y_train": Y, "x_test": X[:9], "y_test": Y[:9]} | changes
        np.savez(tmp_path / "data.npz", **{k: v for k, v in arrays.items() if v is not None})
        return npz(str(tmp_path / "data.npz"), **(options or {}))

    return saved


@pytest.mark.parametrize(
    "labels",
    [
        Y + 1,
        Y * 10 - 5,
        Y.astype(float),
        Y[:, None],
        np.eye(3)[Y],
        np.array(["a", "b ", "é"])[Y],
        np.array([b"a", b"b", b"c"])[Y],
    ],
)
def test_labels_in_any_usual_form(load, labels):
    source = load(y_train=labels, y_test=labels[:9])
    assert (source.train.targets.tolist(), source.test.targets.tolist()) == (
        Y.tolist(),
        Y[:9].tolist(),
    )


def test_inputs_in_any_usual_form(load):
    first = X.transpose(0, 3, 1, 2)
    assert np.array_equal(load(x_train=first, x_test=first[:9]).train.inputs, X)
    assert np.array_equal(load(x_train=None, X_Train=np.asfortranarray(X)).train.inputs, X)
    assert np.array_equal(load(x_train=X.astype(">f8"), x_test=X[:9] * 1.0).train.inputs, X)
    assert len(load(x_test=None, y_test=None, Xtest=X[:9], test_labels=Y[:9]).test) == 9
    for inputs, options, shape in (
        (X[..., 0], {}, (1, 6, 5)),
        (X[..., 0], {"layout": "sequence"}, (6, 5)),
        (X[:, 0, :, 0], {}, (5,)),
    ):
        source = load(options, x_train=inputs, x_test=inputs[:9])
        assert Data(source).input_shape == shape


def test_real_targets_are_a_regression(load):
    source = load(y_train=Y + 0.5, y_test=Y[:9] + 0.25)
    assert (source.classes, source.test.targets.shape) == (None, (9, 1))
    assert load({"task": "regression"}).classes is None


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a user's file was unpickled",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {
                "x_test": np.where(np.arange(9)[:, None, None, None] == 4, np.nan, X[:9]),
                "x_train": X * 1.0,
            },
            "x_test.*NaN.*number 4",
        ),
        ({"y_train": np.where(Y == 1, np.inf, Y)}, "train targets hold NaN or infinity"),
        ({"y_test": Y[:9] + 1}, "class 3 is in the test set"),
        ({"y_train": Y[:29]}, "x_train has 30 samples, but y_train has 29"),
        ({"y_test": None}, "no y_test"),
        ({"x_test": X[:9, :5]}, r"x_test is \(9, 5, 5, 3\)"),
        ({"x_train": X[:, :3], "x_test": X[:9, :3]}, "dataset.layout"),
        ({"y_train": np.array([Explosive()] * 30)}, "y_train holds Python objects"),
        ({"x": X}, "mean the same"),
        ({"x_test": X[:9] / 255}, "scales may differ"),
        ({"x_test": None, "y_test": None, "x_test_clean": X}, "no x_test"),
        (
            {"y_train": np.eye(3)[Y] * 0.7 + 0.1, "y_test": np.eye(3)[Y[:9]] * 0.7 + 0.1},
            "nearly one-hot",
        ),
        ({"x_test": X[:0]}, "x_test is empty"),
    ],
)
def test_a_broken_archive_is_explained(load, changes, message):
    with pytest.raises(SetupError, match=rf"data\.npz.*{message}"):
        load(**changes)


def test_a_file_that_is_no_archive(tmp_path):
    import pickle

    (tmp_path / "data.npz").write_bytes(pickle.dumps(Explosive()))
    with pytest.raises(SetupError, match=r"not a whole \.npz"):
        npz(str(tmp_path / "data.npz"))
    with pytest.raises(SetupError, match="No such file"):
        npz(str(tmp_path / "other.npz"))


def test_two_archives_in_one_sweep_stay_apart(fa_run, tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    np.savez(tmp_path / "b.npz", x=X, y=Y[::-1])
    outcome = fa_run("-m", "dataset=npz", "dataset.path=a.npz,b.npz")
    assert len(outcome.results) == 2
    assert "b.npz" in (outcome.folder / "comparison.md").read_text(encoding="utf-8")


def test_splits_are_disjoint_and_scaled_by_the_training_set(load):
    data = Data(load(x_test=None, y_test=None), Holdout(val=0.25))
    first, second = (data.split(seed, torch.device("cpu")) for seed in (0, 1))
    assert sorted(torch.cat([first.train.rows, first.val.rows, first.test.rows]).tolist()) == list(
        range(30)
    )
    assert (len(first.val), len(first.test)) == (6, 6)
    assert torch.equal(first.test.rows, second.test.rows)
    assert torch.equal(first.val.rows, second.val.rows)
    train = first.train
    raw = torch.tensor(X[train.rows]).float()
    expected = (raw - raw.mean((0, 1, 2))) / raw.std((0, 1, 2), correction=0)
    assert_same(train.head(99)[0], expected.permute(0, 3, 1, 2), 1e-5)


def test_augmentation_equals_padding_cropping_and_flipping():
    augmentation = Augmentation(flip=True, crop=2)
    draws = augmentation.draw(30, torch.Generator().manual_seed(0))
    assert [sorted(set(column.tolist())) for column in draws.T] == [[-2, -1, 0, 1, 2]] * 2 + [
        [0, 1]
    ]
    for image, actual, (down, right, flip) in zip(
        X, augmentation(torch.tensor(X), draws), draws.tolist(), strict=True
    ):
        padded = np.pad(image, ((2, 2), (2, 2), (0, 0)), "reflect")
        assert np.array_equal(
            actual, padded[2 + down :, 2 + right :][:6, :5][:, :: -1 if flip else 1]
        )


def test_the_synthetic_regression_follows_its_formula():
    test = synth_regression().test
    angles = test.inputs.numpy().mean(1, keepdims=True) + np.linspace(-np.pi / 2, np.pi / 2, 10)
    np.testing.assert_allclose(test.targets, np.cos(angles), atol=1e-5)


def test_split_folders_are_never_read_as_classes(tmp_path):
    source = folder(fill(tmp_path / "kaggle", ("training_set", "test_set")), tmp_path)
    assert (source.classes, len(source.test)) == (["cat", "dog"], 10)
    with pytest.raises(SetupError, match="no class folder"):
        folder(fill(tmp_path / "flat", [""], ("train", "test")), tmp_path)


def test_an_image_of_unknown_range_is_refused(tmp_path):
    Image.new("F", (8, 6), 0.5).save(fill(tmp_path / "data") / "train" / "cat" / "scan.tif")
    with pytest.raises(SetupError, match=r"scan\.tif.*32-bit"):
        folder(tmp_path / "data", tmp_path)


def test_torch_data_sets_with_the_same_labels_differ_in_fingerprint():
    images, labels = torch.tensor(X).float(), torch.tensor(Y)
    sources = (from_torch(TensorDataset(inputs, labels), "mine") for inputs in (images, images + 1))
    first, second = (Data(source) for source in sources)
    assert first.fingerprint != second.fingerprint
    assert first.input_shape == (3, 6, 5)
    with pytest.raises(SetupError, match="input, target"):
        from_torch(TensorDataset(images), "mine")
