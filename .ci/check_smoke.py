"""Fails unless the table has a good row for every rule in conf/mode/."""

import csv
import sys
from pathlib import Path

modes = {path.stem for path in (Path(__file__).parents[1] / "conf" / "mode").glob("*.yaml")}
rows = csv.DictReader(Path(sys.argv[1]).read_text(encoding="utf-8").splitlines())
# Chance is 10%. MeZO learns from one number in each step, which is slow by nature.
floors = {"MeZO": 25, "untrained": 0}
trained = {r["mode"] for r in rows if float(r["test_accuracy"] or 0) > floors.get(r["mode"], 50)}
if trained != modes:
    sys.exit(f"These rules did not train: {', '.join(sorted(modes - trained))}")
print(f"All {len(modes)} modes ran, and each rule trained.")
