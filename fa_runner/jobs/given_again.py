"""Finding again the model and the rule of a run that `fa_runner.compare` was given in Python."""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from fa_runner.config.given_code import GivenCode, importable, is_given, name_in
from fa_runner.config.resolve import result_of
from fa_runner.errors import SetupError
from fa_runner.jobs.code_digest import digest_of_all
from fa_runner.jobs.files_read import digest_without_files
from fa_runner.jobs.object_digest import ObjectDigest

Code = Callable[..., Any]


def given_again(
    folder: Path, checkpoint: Mapping[str, Any], model: Code | None, mode: Code | None
) -> AbstractContextManager[None]:
    """Inside it, the run's targets can be imported. Only a rule that predicts is needed."""
    result = result_of(folder)
    found = {}
    for group, passed in (("model", model), ("mode", mode)):
        target = checkpoint["config"][group].get("_target_")
        if passed is not None and not is_given(target):
            raise SetupError(f"The run's {group} is {target}, so load_model takes no {group}=.")
        if is_given(target) and (group == "model" or checkpoint["own_prediction"]):
            code = _chosen(group, target, passed, digest_without_files(result, group))
            found[name_in(target)] = GivenCode(code, digest="")
    return importable(found) if found else nullcontext()


def _chosen(group: str, target: str, passed: Code | None, digest: str | None) -> Code:
    name = name_in(target)
    if passed is None:
        defined = getattr(sys.modules["__main__"], name.removeprefix("own_"), None)
        if callable(defined) and _is_unedited(defined, target, digest):
            return defined
        raise SetupError(
            f"The run's {group} '{name}' was given to fa_runner.compare, and this process has no "
            f"unedited one of that name. Pass it as load_model(folder, {group}=…)."
        )
    if digest and not _is_unedited(passed, target, digest):
        warnings.warn(
            f"This {group} differs from the one that the run had, in its code or in a value that "
            "it uses. So the same weights may compute something else.",
            stacklevel=4,
        )
    return passed


def _is_unedited(code: Code, target: str, digest: str | None) -> bool:
    with suppress(SetupError):
        return digest_of_all({target: ObjectDigest(code, name_in(target)).text}) == digest
    return False
