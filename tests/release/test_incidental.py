"""A stored run keeps its identity only while the same keys are left out of it."""

import re
from dataclasses import fields

from fa_runner.config.settings import SETTINGS
from fa_runner.data.tables.options import Options
from fa_runner.schema import Settings, is_incidental

LEFT_OUT = re.compile(
    r"(seed|device|data_dir|output_dir|dry_run|tune|threads|checkpoint_seconds|limits\..*|wandb\..*"
    r"|stack|search\..*|init_from|lr_source|dataset\.((val_|test_)?path|workers|memory_limit_mb)"
    r"|dataset\.(encoding|header|decimal|thousands|day_first|missing(\..*)?|sheet)"
    r"|dataset\.(.*\.)?(root|data_dir))$"
)


def test_the_annotations_leave_out_the_keys_that_stored_runs_left_out():
    names = {*SETTINGS, *Settings.model_fields, *(field.name for field in fields(Options))}
    names |= {"root", "workers", "memory_limit_mb"}
    for form in ("{}", "{}.x", "mode.{}", "dataset.{}", "dataset.{}.x", "dataset.x.{}"):
        for key in map(form.format, names):
            assert is_incidental(key) == bool(LEFT_OUT.match(key)), key
