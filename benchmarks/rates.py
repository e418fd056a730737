"""Tunes the rates of conf/rates.yaml again, and writes the winners into it.

    python -m benchmarks.rates                           every entry, which takes many hours
    python -m benchmarks.rates tour --rules PC,FF        these rules of one entry
    python -m benchmarks.rates mnist-mlp-adam data_dir=~/data device=cuda

After a stop, the same command goes on.
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

import fa_runner
from fa_runner.cli import run
from fa_runner.config.rates import TABLE, Entry, Table, read_table
from fa_runner.files import write_text
from fa_runner.report.comparison import compare
from fa_runner.report.rows import extremes
from fa_runner.schema import is_incidental
from fa_runner.store.runs import find_runs


def winners(entry: Entry, rules: list[str], extra: list[str], folder: Path) -> dict[str, float]:
    (setting,) = entry.settings
    search = [*setting.split(), *entry.search.split(), *extra]
    rates = {}
    for rule in rules:
        own_folder = folder / rule
        if run.main(["-m", *search, f"mode={rule}", f"output_dir={own_folder}"]) != 0:
            sys.exit(f"The search for {rule} did not finish, so its entry is unchanged.")
        row, *others = compare(find_runs([own_folder]), ["lr"]).rows
        if others or row.outsiders or len(row.searches) > 1:
            sys.exit(f"{own_folder} also has the runs of another search. Give a new --out.")
        if not row.group.finished:
            sys.exit(f"{rule} diverged at every rate, so its entry is unchanged.")
        if side := extremes(row, ["lr"]).get("lr"):
            print(f"The best rate of {rule} is the {side} that was tried.")
        rates[row.group.mode] = float(row.group.settings["lr"])
    return rates


def record(entry: Entry, rates: dict[str, float]) -> None:
    """The note keeps what it said of the rates that were not searched."""
    searched = f"Version {fa_runner.__version__} chose the rates of {', '.join(rates)} by `search`."
    if rates.keys() >= entry.tuned.keys():
        entry.note = searched
    elif searched not in (entry.note or ""):
        entry.note = f"{entry.note or ''} {searched}".strip()
    entry.tuned = entry.tuned | rates
    entry.borrowed = {rule: rate for rule, rate in entry.borrowed.items() if rule not in rates}


def write_table(table: Table, path: Path) -> None:
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    header = "".join(itertools.takewhile(lambda line: line.startswith("#"), lines))
    content = yaml.safe_dump(
        table.model_dump(exclude_defaults=True),
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
        width=88,
    )
    write_text(path, header + content)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="entries, and key=value for where they run")
    parser.add_argument("--rules", help="separated by commas (default: an entry's tuned ones)")
    parser.add_argument("--table", type=Path, default=TABLE)
    parser.add_argument("--out", type=Path, default=Path("outputs/rates"))
    flags = parser.parse_intermixed_args(argv)

    table = read_table(flags.table)
    extra = [word for word in flags.words if "=" in word]
    for key in (word.partition("=")[0] for word in extra):
        if not is_incidental(key) or key.startswith(("seed", "search.", "init_from")):
            parser.error(f"{key} would change the setting or its search. Edit the entry instead.")
    tunable = [name for name, it in table.entries.items() if it.borrowed and not it.published]
    names = [word for word in flags.words if "=" not in word]
    names = names or [name for name in tunable if table.entries[name].tuned]
    for name in names:
        if name not in tunable:
            parser.error(f"{name} is no entry of our own rates. Those are {', '.join(tunable)}.")
        if not (flags.rules or table.entries[name].tuned):
            parser.error(f"{name} has no tuned rate yet. Give --rules.")

    for name in names:
        entry = table.entries[name]
        rules = flags.rules.split(",") if flags.rules else list(entry.tuned)
        record(entry, winners(entry, rules, extra, flags.out / name))
        write_table(table, flags.table)


if __name__ == "__main__":
    main()
