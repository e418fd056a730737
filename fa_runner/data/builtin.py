"""The built-in data sets: digits, two synthetic tasks, and the official MNIST and CIFAR files."""

import dataclasses
import importlib.util
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from filelock import FileLock
from pydantic import Field
from torch import Tensor

from fa_runner.data.images.load import folder
from fa_runner.data.source import InMemory, Source
from fa_runner.errors import SetupError, first_line
from fa_runner.streams import stream

_TEN = [str(label) for label in range(10)]


def digits() -> Source:
    """The 8×8 digits of Alpaydin and Kaynak, which ship with scikit-learn."""
    # Its own loader would import half of SciPy, which takes longer than an epoch.
    package: Any = importlib.util.find_spec("sklearn")
    file = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    rows = torch.from_numpy(np.loadtxt(file, np.float32, delimiter=","))
    samples = InMemory((rows[:, :-1] / 16).view(-1, 8, 8, 1), rows[:, -1].long())
    return Source(samples, None, _TEN, "scikit-learn", is_built_in=True)


SampleCount = Annotated[int, Field(ge=1, le=10**7)]


def synth_regression(train_samples: SampleCount = 5000, test_samples: SampleCount = 1000) -> Source:
    """Frenkel et al. 2019: 256 inputs from N(μ, 1); target i is cos(mean(x) − π/2 + iπ/9)."""
    generator = stream(0, "synth_regression")
    samples = train_samples + test_samples
    centres = torch.empty(samples, 1).uniform_(-math.pi, math.pi, generator=generator)
    inputs = centres + torch.randn(samples, 256, generator=generator)
    targets = (inputs.mean(1, keepdim=True) - math.pi / 2 + torch.arange(10) * math.pi / 9).cos()
    return _split(inputs, targets, train_samples, None)


def synth_classification(
    train_samples: SampleCount = 25000, test_samples: SampleCount = 5000
) -> Source:
    """Frenkel et al. 2019: ten classes, each of five clusters in 256 dimensions."""
    from sklearn.datasets import make_classification

    features = {"n_features": 256, "n_informative": 128, "n_redundant": 0}
    clusters = {"n_classes": 10, "n_clusters_per_class": 5, "class_sep": 4.5}
    samples = train_samples + test_samples
    inputs, labels = make_classification(samples, **features, **clusters, random_state=0)
    return _split(torch.tensor(inputs).float(), torch.tensor(labels).long(), train_samples, _TEN)


def _split(
    inputs: torch.Tensor, targets: torch.Tensor, train: int, classes: list[str] | None
) -> Source:
    parts = InMemory(inputs[:train], targets[:train]), InMemory(inputs[train:], targets[train:])
    return Source(*parts, classes, "generated", is_built_in=True)


OFFICIAL = "official archive"


def mnist(data_dir: str) -> Source:
    return _idx_source(Path(data_dir), "MNIST")


def fashion_mnist(data_dir: str) -> Source:
    return _idx_source(Path(data_dir), "FashionMNIST")


def cifar10(data_dir: str) -> Source:
    root = Path(data_dir)
    has_archive = any(
        (root / n).exists() for n in ("cifar-10-batches-py", "cifar-10-python.tar.gz")
    )
    if not has_archive and (root / "cifar10" / "train").is_dir():
        source = folder(str(root / "cifar10"), data_dir, image_size=32, channels=3)
        return dataclasses.replace(source, title="image folders", is_built_in=True)
    return _cifar_source(root, "CIFAR10")


def cifar100(data_dir: str) -> Source:
    return _cifar_source(Path(data_dir), "CIFAR100")


def _idx_source(root: Path, name: str) -> Source:
    raw = root / name / "raw"
    parts = []
    for split in ("train", "t10k"):
        images = _idx_tensor(raw / f"{split}-images-idx3-ubyte", name)
        labels = _idx_tensor(raw / f"{split}-labels-idx1-ubyte", name)
        if len(images) != len(labels):
            raise SetupError(f"{raw} has {len(images)} {split} images, but {len(labels)} labels.")
        parts.append(InMemory(images[..., None], labels.long()))
    return Source(
        parts[0], parts[1], [str(label) for label in range(10)], OFFICIAL, is_built_in=True
    )


def _idx_tensor(path: Path, name: str) -> Tensor:
    tensor = _read_idx(path)
    if tensor is None:
        with _download_lock(path.parent):
            if _read_idx(path) is None:
                _download_idx(path, name)
        tensor = _read_idx(path)
    if tensor is None:
        raise SetupError(f"{path} is not a whole IDX file. Delete it and run again.")
    return tensor


def _read_idx(path: Path) -> Tensor | None:
    """None for a file that is missing or cut short; torchvision checks only that it exists."""
    content = path.read_bytes() if path.is_file() else b""
    if len(content) < 4 or content[:3] != b"\0\0\x08" or len(content) < 4 + 4 * content[3]:
        return None
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    return torch.tensor(values).view(shape) if len(values) == math.prod(shape) else None


def _download_idx(path: Path, name: str) -> None:
    from torchvision import datasets

    published = getattr(datasets, name)
    archive = f"{path.name}.gz"
    checksum = dict(published.resources)[archive]
    for mirror in published.mirrors:
        try:
            datasets.utils.download_and_extract_archive(mirror + archive, path.parent, md5=checksum)
            return
        except Exception as error:
            cause = error
    state = "is cut short" if path.exists() else "is missing"
    raise _download_error(f"{path.name} {state}", cause, mirror + archive, path.with_name(archive))


def _cifar_source(root: Path, name: str) -> Source:
    from torchvision import datasets

    published = getattr(datasets, name)

    def read(download: bool) -> list[Any]:
        # torchvision checks each file's MD5 sum before it unpickles it.
        return [published(root, train=train, download=download) for train in (True, False)]

    try:
        splits = read(download=False)
    except RuntimeError:
        with _download_lock(root):
            try:
                splits = read(download=True)
            except Exception as error:
                problem = f"{name} is missing or damaged"
                raise _download_error(
                    problem, error, published.url, root / published.filename
                ) from None
    train, test = (
        InMemory(torch.tensor(s.data).contiguous(), torch.tensor(s.targets)) for s in splits
    )
    return Source(train, test, list(splits[0].classes), OFFICIAL, is_built_in=True)


@contextmanager
def _download_lock(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".download.lock"):
            yield
    except OSError as error:
        raise SetupError(
            f"Cannot download into {directory}: {error.strerror}. Choose another data_dir."
        ) from None


def _download_error(problem: str, cause: Exception, url: str, place: Path) -> SetupError:
    return SetupError(
        f"{problem}, and the download failed: {first_line(cause)}\nSave {url} as {place}."
    )
