"""The errors of a file that should hold text."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from fa_runner.errors import SetupError

_OTHER_ENCODING = "Save it as UTF-8, or set dataset.encoding, for example to cp1252 or utf-16."


@contextmanager
def opened_text(path: str, encoding: str) -> Iterator[TextIO]:
    try:
        with open(path, encoding=encoding) as file:  # noqa: PTH123
            if "\0" in file.read(4096):
                raise UnicodeError
            file.seek(0)
            yield file
    except UnicodeError:
        raise SetupError(f"{path} is not text in {encoding}. {_OTHER_ENCODING}") from None
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise SetupError(f"Unknown dataset.encoding {encoding!r}.") from None
    except OSError as error:
        raise SetupError(f"Cannot read dataset.path={path}: {error.strerror}.") from None
