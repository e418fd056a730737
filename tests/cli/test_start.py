import os
import platform
import subprocess
import sys

import pytest
import yaml
from commands import FA_RUN

OFF = "glibc.malloc.tcache_count=0"
OWN = "glibc.malloc.arena_max=4"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such cache")
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ([FA_RUN], f"{OFF}:{OWN}"),
        pytest.param(
            [sys.executable, "-u", "-m", "fa_runner"], f"{OFF}:{OWN}", marks=pytest.mark.zoo
        ),
        pytest.param(
            [sys.executable, "-m", "cProfile", "-o", "profile", "-m", "fa_runner"],
            OWN,
            marks=pytest.mark.zoo,
        ),
    ],
)
def test_the_command_runs_without_mallocs_cache_unless_another_program_hosts_it(
    tmp_path, program, expected
):
    environment = os.environ | {"GLIBC_TUNABLES": OWN}
    environment.pop("FA_RUNNER_RESTARTED", None)
    command = [*program, "--cfg", "wandb.tags=[${oc.env:GLIBC_TUNABLES}]"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment)
    assert yaml.safe_load(printed)["wandb"]["tags"] == [expected]
