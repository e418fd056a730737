"""The text of a file, however it was compressed and encoded."""

import io
import lzma
import math
import tarfile
import zipfile
import zlib

from charset_normalizer import from_bytes
from pandas.io.common import get_handle

from fa_runner.data.limits import require_readable, require_room
from fa_runner.errors import SetupError, first_line

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the first that can decode the file is taken
_DAMAGED = (EOFError, ValueError, zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error)


def read_text(path: str, encoding: str, growth: int, max_bytes: float) -> tuple[str, list[str]]:
    """With \\n for every line end, and notes. `growth` is as for `require_readable`."""
    content, notes = _unpacked(path, growth, max_bytes), []
    if encoding == "auto":
        found = from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
        fitting = {name for match in found for name in match.could_be_from_charset}
        encoding = next((name for name in _ENCODINGS if name in fitting), "utf_8")
        if encoding == "cp1252":
            notes.append("The file is not UTF-8, and is read as Windows-1252 (dataset.encoding).")
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError:
        text = "\0"
    except LookupError:
        raise SetupError(f"Unknown dataset.encoding {encoding!r}.") from None
    if "\0" in text:
        raise SetupError(
            f"{path} is not text in {encoding}. Save it as UTF-8, or set dataset.encoding."
        )
    return text.removeprefix("\ufeff"), notes


def _unpacked(path: str, growth: int, max_bytes: float) -> bytes:
    require_readable(path, growth, max_bytes)
    chunks, size = [], 0
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as opened:
            while chunk := opened.handle.read(2**22):
                chunks.append(chunk)
                size += len(chunk)
                require_room(size * growth, max_bytes, f"Even a part of {path}, once unpacked,")
    except SetupError:
        raise
    except (OSError, ImportError, *_DAMAGED) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise SetupError(f"Cannot read dataset.path={path}: {cause}") from None
    return b"".join(chunks)
