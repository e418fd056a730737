"""Downloads, against a server on the loopback address that serves the official formats."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from fa_runner import SetupError, data
from fa_runner.training.setup.data import _load

RANDOM = np.random.default_rng(0)
GREY = RANDOM.integers(0, 256, (20, 28, 28), dtype=np.uint8)
COLOUR = RANDOM.integers(0, 256, (20, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


def md5(content):
    return hashlib.md5(content).hexdigest()


def idx(array):
    return gzip.compress(
        struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
    )


def cifar_archive(published, monkeypatch):
    batch = pickle.dumps({"data": COLOUR.reshape(20, -1), "labels": LABELS.tolist()})
    meta = pickle.dumps({published.meta["key"]: list("abcdefghij")})
    members = {"train": batch, "test": batch, published.meta["filename"]: meta}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(f"{published.base_folder}/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    monkeypatch.setattr(published, "train_list", [["train", md5(batch)]])
    monkeypatch.setattr(published, "test_list", [["test", md5(batch)]])
    monkeypatch.setattr(published, "meta", published.meta | {"md5": md5(meta)})
    monkeypatch.setattr(published, "tgz_md5", md5(buffer.getvalue()))
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path[1:] in served.files else 404)
            self.end_headers()

        def do_GET(self):
            served.fetched.append(self.path[1:])
            self.do_HEAD()
            self.wfile.write(served.files.get(self.path[1:], b""))

        def log_message(self, *args):
            pass

    served = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    address = f"http://127.0.0.1:{served.server_port}/"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served.fetched = []
    served.files = {
        name: idx(GREY if "images" in name else LABELS) for name, _ in datasets.MNIST.resources
    }
    for published in (datasets.MNIST, datasets.FashionMNIST):
        monkeypatch.setattr(published, "mirrors", [f"{address}gone/", address])
        monkeypatch.setattr(published, "resources", [(n, md5(c)) for n, c in served.files.items()])
    for published in (datasets.CIFAR10, datasets.CIFAR100):
        served.files[published.filename] = cifar_archive(published, monkeypatch)
        monkeypatch.setattr(published, "url", address + published.filename)
    threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
    yield served
    served.shutdown()
    served.server_close()


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100"])
def test_a_dry_run_fetches_the_data_for_a_node_without_a_network(fa_run, server, tmp_path, name):
    assert fa_run(f"dataset={name}", "dry_run=true").status == 0
    server.files.clear()
    _load.cache_clear()
    assert fa_run(f"dataset={name}").result["data"]["source"] == "official archive"
    train = getattr(data, name)(tmp_path / "data").train
    assert np.array_equal(
        train.inputs, GREY[..., None] if "mnist" in name else COLOUR.transpose(0, 2, 3, 1)
    )
    assert np.array_equal(train.targets, LABELS)


@pytest.mark.parametrize(
    ("name", "file", "archive"),
    [
        ("mnist", "MNIST/raw/train-images-idx3-ubyte", "MNIST/raw/train-images-idx3-ubyte.gz"),
        ("cifar10", "cifar-10-batches-py/train", "cifar-10-python.tar.gz"),
    ],
)
def test_a_truncated_file_is_fetched_again_or_named(server, tmp_path, name, file, archive):
    load = getattr(data, name)

    def truncate():
        for path in (tmp_path / file, tmp_path / archive):
            path.write_bytes(path.read_bytes()[:-50])

    whole = load(tmp_path).train.digest()
    truncate()
    assert load(tmp_path).train.digest() == whole
    truncate()
    content = server.files.pop(archive.rpartition("/")[2])
    with pytest.raises(SetupError) as refusal:
        load(tmp_path)
    assert str(refusal.value).endswith(f"as {tmp_path / archive}.")
    (tmp_path / archive).write_bytes(content)
    assert load(tmp_path).train.digest() == whole


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_parallel_jobs_download_once(server, tmp_path, name):
    getattr(data, name)(tmp_path / "alone")
    alone, server.fetched = server.fetched, []
    with ThreadPoolExecutor(4) as pool:
        sources = list(pool.map(getattr(data, name), [tmp_path] * 4))
    assert len({source.train.digest() for source in sources}) == 1
    assert server.fetched == alone


def test_cifar10_from_image_folders_and_never_mixed_with_the_archive(fa_run, server, tmp_path):
    for split in ("train", "test"):
        for index, image in enumerate(COLOUR[::-1]):
            folder = tmp_path / "data" / "cifar10" / split / f"class{index % 2}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{index}.png")
    outcome = fa_run("dataset=cifar10", "mode=DRTP")
    assert (outcome.result["data"]["source"], server.fetched) == ("image folders", [])
    (tmp_path / "data" / "cifar-10-python.tar.gz").write_bytes(
        server.files["cifar-10-python.tar.gz"]
    )
    _load.cache_clear()
    both = fa_run("dataset=cifar10", "mode=DRTP", into=outcome.folder)
    assert sorted(row["data"][:8] for row in both.table) == ["image fo", "official"]
