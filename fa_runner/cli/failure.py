"""Ending a command on an error that its user can mend."""

import io
import os
import sys
from collections.abc import Callable

from fa_runner.errors import SetupError

SETUP_ERROR = 2


def exit_status(command: Callable[[], int]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a character that its encoding lacks is no error
            stream.reconfigure(errors="backslashreplace")
    try:
        return command()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (SetupError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        cause = str(error)
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}"
        print(f"error: {cause}", file=sys.stderr)
        return SETUP_ERROR
