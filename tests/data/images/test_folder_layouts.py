"""Folders in which nothing may be lost, repeated or mistaken without a word."""

import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from fa_runner import SetupError
from fa_runner.data import folder
from fa_runner.data.holdout import Holdout
from fa_runner.data.splits import Data


@pytest.fixture
def read(tmp_path):
    def fill_and_read(places="", **options):
        for level, place in enumerate(places.split()):
            (tmp_path / "d" / place).mkdir(parents=True, exist_ok=True)
            for index in range(2):
                Image.new("L", (4, 4), level).save(tmp_path / "d" / place / f"{index}.bmp")
        return folder(tmp_path / "d", tmp_path, **options)

    return fill_and_read


@pytest.mark.parametrize(
    ("places", "classes", "tested"),
    [
        ("TrainSet/a TrainSet/b TestSet/a TestSet/b", "a b", 4),
        ("trainingset/a trainingset/b testset/a", "a b", 2),
        ("photos/a photos/b", "a b", 0),
        ("photos/train/a photos/train/b photos/test/a photos/test/b", "a b", 4),
        ("seg_train/x/a seg_train/x/b seg_test/y/a seg_test/y/b seg_pred/z", "a b", 4),
        ("train/a train/b val/a test", "a b", 2),
        ("train/a/images train/b/images val/b/images test/images", "a b", 2),
        ("cat/images bullet_train/images", "bullet_train cat", 0),
        ("positive_test negative_test", "negative_test positive_test", 0),
    ],
)
def test_ordinary_layouts(read, places, classes, tested):
    source = read(places)
    assert (source.classes, len(source.train)) == (classes.split(), 4)
    assert len(source.test or ()) == tested
    used = len(source.train) + tested
    assert (used < 2 * len(places.split())) == any("2 images" in note for note in source.notes)


def test_an_unclear_layout_is_refused_until_the_splits_are_named(read):
    with pytest.raises(SetupError, match=r"dataset\.splits"):
        read("learn/a learn/b exam/a exam/b")
    source = read(splits={"train": "learn", "test": "exam"})
    assert source.train.inputs[:, 0, 0, 0].tolist() == [0, 0, 1, 1]
    assert source.test.inputs[:, 0, 0, 0].tolist() == [2, 2, 3, 3]
    with pytest.raises(SetupError, match="Did you mean 'exam'"):
        read(splits={"train": "learn", "test": "exams"})


def test_a_class_called_train_hides_no_other(read):
    with pytest.raises(SetupError, match=r"dataset\.splits=none"):
        read("car/sedan car/suv train/steam train/electric")
    assert read(splits="none").classes == ["car", "train"]


@pytest.mark.parametrize(
    ("link", "to", "message"),
    [("c", "gone", "not there"), ("a/here", ".", "loop"), ("a/up", "..", "loop")],
)
def test_a_broken_or_looping_link_is_named(read, tmp_path, link, to, message):
    read("a b")
    (tmp_path / "d" / link).symlink_to(to)
    with pytest.raises(SetupError, match=f"{link}.*{message}"):
        read()


def test_what_is_repeated_or_passed_over_is_said(read, tmp_path):
    read("a b")
    (tmp_path / "d" / "c").symlink_to("a")
    (tmp_path / "d" / "scans").mkdir()
    (tmp_path / "d" / "scans" / "0.dcm").touch()
    notes = "\n".join(read().notes)
    assert all(part in notes for part in ("2 images count more than once", "1 .dcm", "scans"))


LEVELS = np.arange(64).reshape(8, 8) * 16 + 1


def save_deep_colour(path, levels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    header = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("kind", ["u2.png", "u2.pgm", "u2.tif", "i2.tif", "colour.png"])
def test_deep_images_keep_every_level(read, tmp_path, kind):
    levels = np.stack([LEVELS, LEVELS + 1, LEVELS + 2], -1) if "colour" in kind else LEVELS
    for name in "ab":
        (tmp_path / "d" / name).mkdir(parents=True)
        if "colour" in kind:
            save_deep_colour(tmp_path / "d" / name / kind, levels)
        else:
            Image.fromarray(levels.astype(kind[:2])).save(tmp_path / "d" / name / kind)
    assert np.array_equal((read().train.inputs[0] * 65535).round().squeeze(), levels)
    assert len(read(image_size=4).train.inputs.unique()) >= 16


def test_new_pixels_in_a_streamed_file_change_the_fingerprint(read, tmp_path):
    def data():
        return Data(read(memory_limit_mb=0), Holdout(val=0, group="none"))

    read("a b")
    before, path = data(), tmp_path / "d" / "a" / "0.bmp"
    status = path.stat()
    os.utime(path, (1, 1))
    assert data().fingerprint == before.fingerprint
    Image.new("L", (4, 4), 9).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert data().fingerprint != before.fingerprint


def test_a_damaged_cache_is_not_believed(read, tmp_path):
    clean = read("a b c").train.inputs
    (cache,) = (tmp_path / "cache").glob("images-*")
    content = cache.read_bytes()
    assert b"\2" * 32 in content
    cache.write_bytes(content.replace(b"\2" * 32, b"\0" * 32))
    assert torch.equal(read().train.inputs, clean)


@pytest.mark.parametrize("row", ["{}.bmp\t{}\t0\t0\t4\t4", "{},{}", "images/{}.bmp {}"])
def test_a_flat_split_with_a_list_of_labels(read, tmp_path, row):
    with pytest.raises(SetupError, match="lists each one's name and class"):
        read("train/n1/images train/n2/images val/images test/images")
    (tmp_path / "d/val/notes.txt").write_text(f"{row.format(0, 'n2')}\n{row.format(1, 'n1')}\n")
    Image.new("L", (4, 4), 77).save(tmp_path / "d/val/images/0.bmp")
    test = read().test
    assert (test.inputs[:, 0, 0, 0].tolist(), test.targets.tolist()) == ([2, 77], [0, 1])
