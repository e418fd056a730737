"""Fails unless the table has a good row for every rule in conf/mode/."""

import csv
import sys
from pathlib import Path

modes = {path.stem for path in (Path(__file__).parents[1] / "conf" / "mode").glob("*.yaml")}
rows = csv.DictReader(Path(sys.argv[1]).read_text(encoding="utf-8").splitlines())
trained = {row["mode"] for row in rows if float(row["test_accuracy"] or 0) > 50}
if trained != modes:
    sys.exit(f"These rules did not train: {', '.join(sorted(modes - trained))}")
print(f"All {len(modes)} rules trained.")
