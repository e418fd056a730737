"""Putting a comparison on the screen and on disk."""

import base64
import re
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from fa_runner.files import replacing, write_text
from fa_runner.report import tables
from fa_runner.report.comparison import Comparison
from fa_runner.report.series import charts


def print_comparison(comparison: Comparison) -> None:
    header, rows = tables.text_table(comparison)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < len(comparison.columns) else "right")
    for row in rows:
        table.add_row(*row)
    # Wide enough that no figure is ever shortened; a narrow terminal wraps the lines.
    console = Console(markup=False, highlight=False, emoji=False, width=1000)
    console.print()
    console.print(table)
    console.print(tables.caption(comparison), style="dim", soft_wrap=True)
    for note in tables.notes(comparison):
        console.print(note, style="yellow", soft_wrap=True)


def write_report(comparison: Comparison, folder: Path) -> None:
    import jinja2

    from fa_runner.report.figures import render

    (folder / "figures").mkdir(parents=True, exist_ok=True)
    write_text(folder / "comparison.md", tables.markdown(comparison))
    write_text(folder / "comparison.csv", tables.comma_separated(comparison))
    write_text(folder / "comparison.tex", tables.latex(comparison))
    figures = []
    for chart in charts(comparison):
        files = render(chart)
        name = re.sub(r"[^\w.-]", "_", chart.name)
        for suffix, content in files.items():
            with replacing(folder / "figures" / f"{name}.{suffix}") as file:
                file.write(content)
        figures.append((chart.caption, base64.b64encode(files["png"]).decode()))
    header, rows = tables.text_table(comparison)
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        header=header,
        rows=rows,
        keys=len(comparison.columns),
        caption=tables.caption(comparison),
        notes=tables.notes(comparison),
        figures=figures,
    )
    write_text(folder / "report.html", page)
    print(f"Tables, figures and report.html are in {folder}")
