import numpy as np
import pytest
import scipy
import torch
from commands import read_checkpoint
from nets import assert_same
from torch.nn import functional as F

from fa_runner import load_model
from fa_runner.data.transforms import fit_filter, whitened

SHARED = (
    "dataset=npz",
    "dataset.path=d.npz",
    "model=cnn",
    "model.channels=[2]",
    "model.hidden=[4]",
)


def smooth_images(count, channels=3):
    """Neighbouring pixels and the channels are alike, as in photographs."""
    noise = np.random.default_rng(0).normal(size=(count, 9, 9, channels))
    blurred = scipy.ndimage.gaussian_filter(noise, (0, 0.8, 0.8, 0.6))
    return (128 + 30 * blurred / blurred.std()).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("channels", [1, 3])
def test_each_pixel_is_the_centre_of_its_zca_whitened_patch(channels):
    images = smooth_images(200, channels).transpose(0, 3, 1, 2) / 255 - 0.5
    tiles = images.reshape(-1, channels, 3, 3, 3, 3).transpose(0, 2, 4, 1, 3, 5)
    patches = tiles.reshape(-1, channels * 9)
    covariance = np.cov(patches.T, bias=True)
    damped = covariance + 0.01 * np.trace(covariance) / len(covariance) * np.eye(len(covariance))
    white = patches @ np.linalg.inv(scipy.linalg.sqrtm(damped))
    centres = white.reshape(-1, channels, 9)[:, :, 4]
    expected = centres / np.sqrt(centres.var(0).mean())

    given = torch.tensor(images).float()
    found = whitened(given, fit_filter(given, 3))
    assert found.shape == given.shape
    assert np.allclose(found[:, :, 1::3, 1::3].movedim(1, -1).flatten(0, 2), expected, atol=1e-4)


@pytest.fixture
def images(tmp_path):
    x, y = smooth_images(60), np.arange(60) % 3
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=255 - x, y_test=y)
    np.savez(tmp_path / "other_test.npz", x_train=x, y_train=y, x_test=x // 2, y_test=y)
    return 255 - x, torch.tensor(y)


def test_the_filter_comes_from_the_training_set_and_stays_with_the_model(fa_run, images):
    first = fa_run(*SHARED, "dataset.whiten_patches=3")
    result, (x, y) = first.result, images
    assert result["test_loss"] != fa_run(*SHARED).result["test_loss"]
    loss = F.cross_entropy(load_model(result["folder"], raw=True)(x), y).item()
    assert loss == pytest.approx(result["test_loss"], rel=1e-5)

    other = fa_run(*SHARED, "dataset.whiten_patches=3", "dataset.path=other_test.npz").result
    assert_same(*(read_checkpoint(run)["input_whitening"] for run in (result, other)), 0)

    start = (f"init_from={first.folder}", "epochs=0")
    assert "dataset.whiten_patches=3" in fa_run.error(*SHARED, *start)
    again = fa_run(*SHARED, *start, "dataset.whiten_patches=3").result
    assert again["test_loss"] == pytest.approx(result["test_loss"], rel=1e-6)


@pytest.mark.parametrize(
    "options", [(4,), (11,), (3, "dataset.path=rows.npz"), (3, "dataset.path=blank.npz")]
)
def test_what_cannot_be_whitened_is_refused(fa_run, tmp_path, images, options):
    x, y = images
    np.savez(tmp_path / "rows.npz", x=x.reshape(60, -1), y=y)
    np.savez(tmp_path / "blank.npz", x=0 * x, y=y)
    side, *data = options
    assert "dataset.whiten_patches" in fa_run.error(
        *SHARED, f"dataset.whiten_patches={side}", *data
    )
