"""What a result records of how it was made: the command, and the libraries' versions."""

import contextlib
import platform
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import fa_runner

_HIDDEN = "<hidden>"
# They reach the environment or a scheduler. No config has them, so nothing else would store them.
_FOR_HYDRA = re.compile(r"\+*hydra(\.(job|launcher|callbacks)\b[^=]*)?=")
_HARMLESS = re.compile(r"\+*hydra\.(launcher\.\w+=\d+|job\.chdir=\w+)$")
_NAMES_SECRET = re.compile(
    r"(?<![a-z])(token|passw(or)?d|secret|credentials?|auth(orization)?"
    r"|(api|access|secret|private)[_-]?key)\s*[=:]",
    re.IGNORECASE,
)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_QUERY_OF_URL = re.compile(r"(://[^?\s]+\?)[^\s'\"]+")

_ALWAYS = ("torch", "torchvision", "numpy", "hydra-core", "wandb")
_BY_TARGET = {
    "fa_runner.models.hf": ("transformers",),
    "fa_runner.models.timm": ("timm",),
    "fa_runner.data.csv": ("pandas", "scikit-learn", "beautifulsoup4"),
    "fa_runner.data.text": ("beautifulsoup4",),
    "fa_runner.data.folder": ("pillow",),
    "fa_runner.data.digits": ("scikit-learn",),
    "fa_runner.data.synth_classification": ("scikit-learn",),
}
_BY_ENCODING = {"tokenizer": ("transformers", "tokenizers"), "processor": ("pillow",)}
_BY_SUFFIX = {".xlsx": "openpyxl", ".xlsm": "openpyxl", ".parquet": "pyarrow", ".pq": "pyarrow"}


def invocation(words: Sequence[str], working_dir: Path, config_dirs: list[Path]) -> dict[str, Any]:
    """The entries of result.json that say how the command was given."""
    return {
        "command": shlex.join(map(_without_secret, words)),
        "working_dir": str(working_dir),
        "config_dir": str(config_dirs[0]) if config_dirs else None,
    }


def _without_secret(word: str) -> str:
    key, equals, _ = word.partition("=")
    is_for_hydra = _FOR_HYDRA.match(word) and not _HARMLESS.match(word)
    if equals and (is_for_hydra or _NAMES_SECRET.search(word)):
        return f"{key}={_HIDDEN}"
    return _QUERY_OF_URL.sub(rf"\1{_HIDDEN}", _LOGIN_IN_URL.sub(_HIDDEN, word))


def versions(
    config: Mapping[str, Any], encoding: Mapping[str, Any], imported: Mapping[str, Path]
) -> dict[str, str]:
    """`encoding` is the data's, and `imported` has the modules that a user's own code imports."""
    names = [*_ALWAYS, *_for_our_parts(config, encoding), *_distributions_of(imported)]
    found = {"fa-runner": fa_runner.__version__, "python": platform.python_version()}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):  # as if it is only on PYTHONPATH
            found[name] = _version(name)
    return found


def _for_our_parts(config: Mapping[str, Any], encoding: Mapping[str, Any]) -> Iterable[str]:
    for group in ("model", "dataset"):
        yield from _BY_TARGET.get(config[group].get("_target_"), ())
    if config["model"].get("lora"):
        yield "peft"
    for key in _BY_ENCODING:
        yield from _BY_ENCODING[key] if key in encoding else ()
    for key in ("path", "val_path", "test_path"):
        if reader := _BY_SUFFIX.get(Path(str(config["dataset"].get(key))).suffix.lower()):
            yield reader
    if config.get("search", {}).get("trials"):
        yield from ("optuna", "scipy")


def _distributions_of(modules: Mapping[str, Path]) -> Iterable[str]:
    for module, path in sorted(modules.items()):
        for name in _providers().get(module, ()):
            distribution = metadata.distribution(name)
            is_editable = '"editable"' in (distribution.read_text("direct_url.json") or "")
            # A user's own file may have the name of an installed package.
            if is_editable or path.is_relative_to(str(distribution.locate_file(""))):
                yield re.sub(r"[-_.]+", "-", name).lower()


_version = cache(metadata.version)
_providers = cache(metadata.packages_distributions)
