"""Prints pip constraints that hold each dependency at the lowest release that we allow."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
extras = (name for names in project["optional-dependencies"].values() for name in names)
for requirement in (*project["dependencies"], *extras):
    if floor := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print(f"{floor[1]}=={floor[2]}")
