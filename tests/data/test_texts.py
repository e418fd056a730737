import pytest

from fa_runner import SetupError
from fa_runner.data import text
from fa_runner.data.holdout import Holdout

TEXT = "".join(f"line {n}, é𝄞\n" for n in range(10, 30))[:200]


@pytest.fixture
def read(tmp_path):
    def saved(content=TEXT, **options):
        (tmp_path / "t.txt").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return text(str(tmp_path / "t.txt"), **{"context": 8, **options})

    return saved


def test_the_splits_are_stretches_and_each_target_is_the_next_character(read):
    source = read(holdout=Holdout(test=0.25, val=0.2))
    stretches = TEXT[:120], TEXT[120:150], TEXT[150:]
    for part, stretch in zip((source.train, source.val, source.test), stretches, strict=True):
        counted = part.targets >= 0
        assert "".join(source.classes[token] for token in part.inputs[counted]) == stretch[:-1]
        assert "".join(source.classes[token] for token in part.targets[counted]) == stretch[1:]


def test_line_ends_and_a_byte_order_mark_change_nothing(read):
    assert read("\ufeff" + TEXT.replace("\n", "\r\n")).digest == read().digest
    assert read(TEXT.encode("utf-16")).digest == read().digest


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_rare_sign_is_read_as_itself(read, encoding):
    assert "€" in read(("the cat sat on the mat€ and so on\n" * 5).encode(encoding)).classes


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TEXT.encode("utf-16"), {"encoding": "utf-8"}, "dataset.encoding"),
        ("これは、猫です。\n".encode("shift_jis") * 30, {}, "Windows-1252.*dataset.encoding"),
        (TEXT.encode("utf-16-le"), {}, "dataset.encoding"),
        (TEXT.encode("utf-8-sig").replace(b"line 12", b"\xe9"), {}, "dataset.encoding"),
        (TEXT, {"context": 500}, "dataset.context=500"),
        ("", {}, "fewer than two"),
        (TEXT, {"max_bytes": 1000}, "limits.memory_mb"),
        (TEXT, {"fitted": {"characters": "eiln"}}, "vocabulary lacks"),
    ],
    ids=range(8),
)
def test_a_text_that_cannot_be_used(read, content, options, message):
    with pytest.raises(SetupError, match=message):
        read(content, **options)
