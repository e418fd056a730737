"""A rule, a model or a data set declares its options once, in its signature."""

import dataclasses
import inspect
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
import yaml
from hydra.utils import get_object
from omegaconf import OmegaConf
from pydantic_core import PydanticUndefined

import fa_runner
from fa_runner.files import CONF
from fa_runner.models.published import lora
from fa_runner.options import check_options, declared
from fa_runner.rules import PC, SoftHebb
from fa_runner.schema import Dataset, Mode, Settings

SHARED = {"mode": Mode.model_fields, "dataset": Dataset.model_fields, "model": ()}
# What the runner gives, and what only Python can.
GIVEN = {
    *("input_shape", "outputs", "vocabulary", "per_position", "classes", "published", "weights"),
    *("data_dir", "holdout", "fitted", "max_bytes", "reader", "processor", "model_reads"),
    *("model_vocabulary", "prompt", "loss", "head_loss"),
}
# Where a file chooses among the networks that one function builds, or leaves it to the runner.
CHOSEN = {"hidden": [500, 500], "update_in_forward": "auto", "norm": "auto"}
CHOSEN |= {"dropout": False}  # MeZO's, which `attach` leaves to the model's mode
FILES = [path for group in SHARED for path in sorted((CONF / group).glob("*.yaml"))]


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}={path.stem}")
def test_a_yaml_file_lists_the_options_of_its_target_with_their_defaults(path):
    group = path.parent.name
    written = OmegaConf.to_container(OmegaConf.load(path))
    listed = written.get(group, {}) if "@package _global_" in path.read_text() else written
    if listed.get("_target_", "???") == "???":
        assert path.stem in ("custom", "small_mlp")
        return
    is_published = lora.is_offered(listed)
    target = get_object(listed.pop("_target_"))
    options = declared(target)
    if is_published:
        options = {**options, **declared(lora.Request)}
    assert listed.keys() <= {*options, *SHARED[group]}
    if group != "mode":  # a rule need not list those of its ancestors
        assert options.keys() - GIVEN - {*SHARED[group]} <= listed.keys()
    elif "__init__" in vars(target):
        own = inspect.signature(target).parameters.keys() - {"options"}
        assert own - GIVEN <= listed.keys()
    for name in listed.keys() & options.keys() - {*Dataset.model_fields}:
        default, value = options[name].default, listed[name]
        if default is not inspect.Parameter.empty and "${" not in str(value):
            default = list(default) if isinstance(default, tuple) else default
            assert value in (default, CHOSEN.get(name, default)), name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mode=PC mode.rate=[0.1,0.2]", "mode.rate must be a number above 0, or auto, not [0.1"),
        ("mode=SoftHebb mode.rate=auto", "mode.rate must be a number of 0 or more, or a list"),
        ("mode=DTP mode.nudge=auto", "mode.nudge must be a number above 0"),
        ("mode=FF mode.label=extra_input", "Did you mean 'extra_inputs'"),
        ("model=cnn model.kernel=true", "model.kernel must be a whole number"),
        ("dataset=csv dataset.path=a dataset.target=b dataset.context=0", "dataset.context must"),
        ("dataset=npz dataset.path=a dataset.vocabulary=1", "dataset.vocabulary must be"),
        ("dataset=synth_regression dataset.train_samples=0", "dataset.train_samples must be"),
    ],
)
def test_each_component_checks_an_option_in_its_own_way(fa_run, words, message):
    assert message in fa_run.error(*words.split())


def test_python_gets_the_same_checks():
    with pytest.raises(fa_runner.SetupError, match="momentum must be a number from 0 to below 1"):
        PC(momentum=1)
    assert PC(steps=np.int64(9), rate=torch.tensor(0.5)).steps == 9
    assert SoftHebb(rate=(0.1, 0.2)).freezes_after == 1


MINE = """
from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field
from torch import nn

import fa_runner
from fa_runner.options import Count, Incidental

if TYPE_CHECKING:
    from nowhere import Thing


class Scaled(fa_runner.DirectRule):
    def __init__(
        self,
        *,
        power: Annotated[float, Field(gt=0, le=2)] = 1.0,
        kind: Literal["soft", "hard"] = "soft",
        verbose: Annotated[bool, Incidental] = False,
        **options,
    ):
        super().__init__(**options)

    def source(self, error, batch):
        return error


def net(sizes: list[Count] = (4,), gain: int = 1, act: nn.Module = None, thing: Thing = 0):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.Tanh(), nn.Linear(4, 10))
"""


@pytest.fixture
def mine(fa_run):
    Path("conf/mode").mkdir(parents=True)
    Path("conf/with_options.py").write_text(MINE)
    options = {"_target_": "with_options.Scaled", "power": 1.0, "kind": "soft", "verbose": False}
    Path("conf/mode/mine.yaml").write_text(yaml.safe_dump(options))
    return "-cd", "conf", "mode=mine", "model=custom", "model._target_=with_options.net"


def test_a_users_class_is_treated_like_ours(fa_run, mine):
    assert "mode.power must be a number above 0" in fa_run.error(*mine, "mode.power=3")
    assert "Did you mean 'hard'" in fa_run.error(*mine, "mode.kind=hrad")
    assert "model.sizes must be a list" in fa_run.error(*mine, "+model.sizes=4")
    loose = ("sizes=[2,3]", "gain=0.5", "act={_target_:torch.nn.Tanh}", "thing=any")
    assert fa_run(*mine, *(f"+model.{word}" for word in loose), "dry_run=true").status == 0


def test_a_bare_type_of_a_users_is_no_constraint():
    @dataclasses.dataclass
    class Builder:  # which cannot be hashed
        def __call__(self, hidden: tuple[int] = (8,), clip: float = 1.0, last: Literal[0] = 0): ...

    check_options(Builder(), {"hidden": [8, 8], "clip": None})
    with pytest.raises(fa_runner.SetupError, match="last must be 0"):
        check_options(Builder(), {"last": 1})


def test_an_incidental_option_makes_no_new_run(fa_run, mine):
    first = fa_run(*mine)
    assert "already finished" in fa_run(*mine, "mode.verbose=true", into=first.folder).out
    both = fa_run(*mine, "mode.verbose=true", "seed=1", into=first.folder)
    assert [row["n"] for row in both.table] == ["2"]
    assert "already finished" not in fa_run(*mine, "mode.power=2", into=first.folder).out


def test_a_stored_run_stays_the_same_run_when_its_rule_gains_an_option(fa_run):
    words = "mode=DRTP", "model.hidden=[4]"
    before = fa_run(*words, "~mode.center_targets")
    assert "already finished" in fa_run(*words, into=before.folder).out
    assert [row["n"] for row in fa_run(*words, "seed=1", into=before.folder).table] == ["2"]
    assert "already" not in fa_run(*words, "mode.center_targets=true", into=before.folder).out


def test_no_default_of_the_settings_can_differ_from_that_in_the_yaml_file():
    fields = (
        field for section in (Settings, Mode, Dataset) for field in section.model_fields.values()
    )
    assert {field.default for field in fields if not field.is_required()} <= {
        None,
        PydanticUndefined,
    }
