"""What each key of a config may hold, and whether it counts in a run's identity.

It needs no torch, so stored runs can be read and compared without it.
"""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from fa_runner.options import (
    Count,
    Fingerprinted,
    Fraction,
    ImageSize,
    Incidental,
    Name,
    NotNegative,
    Positive,
    Text,
    Whole,
    declared,
)

_Codes = float | str | Sequence[float | str]
Missing = Annotated[
    _Codes | Mapping[Name, _Codes] | None,
    Field(description="a list such as [-999], or each column's list as in {age:[-999]}"),
]
Bits = Annotated[int, Field(ge=1, le=32)]


class Section(BaseModel):
    model_config = ConfigDict(
        strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )


class Choice(Section):
    """One of a group's choices. Its other keys are the options of its `_target_`."""

    model_config = ConfigDict(extra="allow")
    name: Text


class Mode(Choice):
    distribution: Literal["he_uniform", "he_normal", "xavier", "uniform"]
    fan: Literal["in", "out"]
    gain: float
    seed: Whole | None
    taps: list[Name] | None = Field(examples=["[act1]"])
    tap_position: Literal["activation", "input"]
    parts: Annotated[int, Field(ge=2, le=10**6)] | None = None
    inner: Text
    layers: dict[Name, Any] | None = Field(examples=["{fc1:BP}"])
    backprop: list[Name] = Field(examples=["[gru]"])
    output: Text | None
    noise_mean: float
    noise_std: NotNegative
    feedback_bits: Bits | None
    error_bits: Bits | None
    sparsity: Fraction
    bias_fraction_bits: Annotated[int, Field(ge=0, le=62)] | None
    weight_bits: Bits | None = None
    weight_noise: NotNegative
    share_feedback: bool
    error_at: Literal["auto", "output", "features"]


class Dataset(Choice):
    standardize: bool | Literal["inputs"]
    group: Name
    flip: bool
    crop: Whole
    whiten_patches: Annotated[int, Field(ge=0, le=15)]
    test_fraction: Annotated[float, Field(gt=0, lt=1)]
    image_size: ImageSize | None = None  # which a published model adds to any data set


class Alignment(Section):
    every: Whole
    samples: Annotated[int, Field(ge=2, le=2**62)] | None = None


class Limits(Section):
    jobs: Positive
    parameters: Positive
    memory_mb: Positive | None = None


class Search(Section):
    trials: Count | None = None


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str | None = Field(pattern=r"^[^/\\#?%:]+$", description="text without / \\ # ? % :")
    entity: Text | None
    tags: list[Name] = Field(examples=["[draft]"])


class Settings(Section):
    """One job. The defaults are in conf/config.yaml, and a key that is left out is null."""

    mode: Mode
    dataset: Dataset
    model: Choice
    optimizer: Choice
    scheduler: Choice
    preconditioner: Choice

    lr: Positive
    lr_source: Annotated[Literal["tuned", "published", "borrowed", "given"] | None, Incidental] = (
        None
    )
    epochs: Whole
    batch_size: Count
    seed: Annotated[Whole, Incidental]  # runs that differ only in it are averaged
    loss: Literal["auto", "ce", "bce", "mse"] | dict[str, Any] = Field(
        examples=["{_target_:my.Loss}"]
    )
    val_fraction: Fraction
    subset: Annotated[int, Field(ge=10, le=2**62)] | None = None
    tune: Annotated[list[Text], Incidental] = Field(examples=["[lr]"])
    clip_norm: Positive | None = None
    label_smoothing: Fraction
    patience: Count | None = None
    top_k: Count | None = None
    output_lr: Positive | None = None
    lr_scale: dict[Any, Any] | None = Field(None, examples=["{fc1:0.1}"])
    metric: dict[str, Any] | None = Field(None, examples=["{_target_:my.metric}"])
    init_from: Annotated[Text | None, Incidental] = None
    init_digest: Text | None = None  # worked out from init_from, and hashed in its place

    device: Annotated[str, Incidental] = Field(
        pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N"
    )
    precision: Literal["fp32", "tf32", "bf16"]
    compile: bool
    cuda_graphs: bool
    deterministic: bool
    parallel: Literal["data", "pipeline"] | None = None
    micro_batches: Count | None = None
    threads: Annotated[Annotated[int, Field(ge=1, le=4096)] | None, Incidental]
    stack: Annotated[Count | Literal["auto"], Incidental]

    data_dir: Annotated[Text, Incidental]
    output_dir: Annotated[Text, Incidental]
    checkpoint_seconds: Annotated[NotNegative, Incidental]
    dry_run: Annotated[bool, Incidental]

    alignment: Alignment
    limits: Annotated[Limits, Incidental]
    search: Annotated[Search, Incidental] = Field(default_factory=Search)
    wandb: Annotated[Wandb, Incidental]

    _plain: dict[str, Any] = PrivateAttr()

    @property
    def plain(self) -> dict[str, Any]:
        """The dict that was checked. It is what is hashed, stored, and passed to a `_target_`."""
        return self._plain

    @property
    def is_pipeline(self) -> bool:
        return self.parallel == "pipeline"

    @property
    def only_rescores(self) -> bool:
        """Whether it scores the run of `init_from` again, under that run's rule."""
        return not self.epochs and not is_untrained(self.plain)


def is_untrained(config: Mapping[str, Any]) -> bool:
    """Whether the run is the control that scores the weights from which the others start."""
    return config["mode"].get("_target_") == "fa_runner.rules.shallow.Untrained"


# What decides only how a run is trained.
OF_TRAINING = (
    "lr",
    "output_lr",
    "lr_scale",
    "epochs",
    "batch_size",
    "patience",
    "clip_norm",
    "label_smoothing",
    "optimizer",
    "scheduler",
    "preconditioner",
    "compile",
    "cuda_graphs",
    "parallel",
    "micro_batches",
)


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How a data set's files are read. Under any data set, these names have this meaning."""

    val_path: Annotated[str | None, Fingerprinted] = None
    test_path: Annotated[str | None, Fingerprinted] = None
    header: Annotated[int | bool | str | None, Fingerprinted] = "auto"
    sheet: Annotated[Name | None, Fingerprinted] = None
    encoding: Annotated[Text, Fingerprinted] = "auto"
    decimal: Annotated[str, Fingerprinted] = "auto"
    thousands: Annotated[str, Fingerprinted] = "auto"
    day_first: Annotated[bool | None, Fingerprinted] = None
    missing: Annotated[Missing, Fingerprinted] = None


# These go by name, since a library's data set cannot be annotated. A folder may also be an option
# of a data set within it.
_FOLDERS = ("root", "data_dir")
_OF_LOADING = ("path", "workers", "memory_limit_mb")


def says_where_data_lies(key: str) -> bool:
    """Whether it is an option of a data set that changes neither what is read nor how."""
    group, _, option = key.partition(".")
    return group == "dataset" and (option in _OF_LOADING or option.split(".")[-1] in _FOLDERS)


@cache
def is_incidental(key: str) -> bool:
    """Whether the dotted key is left out of every run's identity."""
    name, dot, rest = key.partition(".")
    if name == "dataset":
        return says_where_data_lies(key) or _is_fingerprinted(rest)
    field = Settings.model_fields.get(name)
    if field is None or Incidental not in field.metadata:
        return False
    return bool(dot) == is_section(field.annotation)


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def _is_fingerprinted(key: str) -> bool:
    name, dot, _ = key.partition(".")
    option = declared(FileOptions).get(name)
    if option is None or not option.is_fingerprinted:
        return False
    return not dot or _takes_mapping(option.annotation)


def _takes_mapping(annotation: Any) -> bool:
    parts = typing.get_args(annotation)
    return typing.get_origin(annotation) is Mapping or any(map(_takes_mapping, parts))
