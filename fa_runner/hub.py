"""The files of a model or a tokenizer: in a folder, or on Hugging Face's hub."""

import functools
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fa_runner.errors import SetupError, first_line


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SetupError(
            f"{name} cannot be imported ({first_line(error)}). Install the extra `{extra}`, as in "
            f"pip install '.[{extra}]'."
        ) from None


def folder_of(key: str, name: str, files: Sequence[str]) -> Path:
    """Of a model on the hub, only the `files` are fetched. They are globs, and none is code."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith((".", "~")) or Path(name).is_absolute():
        raise SetupError(f"{key}={name} is not a folder.")
    return _downloaded(key, name, tuple(files))


@functools.cache
def _downloaded(key: str, name: str, files: tuple[str, ...]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    class LateBar(utils.tqdm):
        """Files that are there already show none."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 3})

    try:
        return Path(snapshot_download(name, allow_patterns=list(files), tqdm_class=LateBar))
    except Exception as error:
        answer = getattr(error, "response", None)
        answer = getattr(error.__cause__, "response", None) if answer is None else answer
        is_unknown = getattr(answer, "status_code", None) in (401, 403, 404)
        if is_unknown or isinstance(error, errors.HFValidationError):
            raise SetupError(
                f"{key}={name} is neither a folder nor a model that the hub gives you. Check the "
                "name; a private or gated model needs `hf auth login`."
            ) from error
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise SetupError(
                f"{key}={name} is no folder and has not been downloaded, and the hub cannot be "
                "reached. Connect once, or give a folder."
            ) from error
        raise SetupError(f"Cannot download {key}={name}: {first_line(error)}") from error


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its progress bars and its reports on loading."""
    transformers = library("transformers", "transformers")
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
