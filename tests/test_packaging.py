import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_file_and_finds_its_configs_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    code = (
        "import sys; sys.path.insert(0, 'site'); from fa_runner.cli import run; print(run.CONF); "
        "sys.exit(run.main(['--cfg']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith(str(tmp_path / "site" / "fa_runner" / "conf"))
    assert "fa_runner.rules.DFA" in done.stdout
    for folder, place in (("fa_runner", "fa_runner"), ("conf", "fa_runner/conf")):
        for path in (ROOT / folder).rglob("*.*"):
            packed = tmp_path / "site" / place / path.relative_to(ROOT / folder)
            assert "__pycache__" in path.parts or packed.read_bytes() == path.read_bytes()
