"""Putting a comparison on disk."""

import base64
import re
import sys
from pathlib import Path

from fa_runner.files import replacing, write_text
from fa_runner.report import paper_files, tables
from fa_runner.report.background import Drawing
from fa_runner.report.captions import caption, notes
from fa_runner.report.charts import charts
from fa_runner.report.comparison import Comparison
from fa_runner.report.paper import PaperTable
from fa_runner.report.text import for_latex

_FIGURES = ("curves", "angles", "angle-by-depth", "probes", "score-by-*")


def write_report(
    comparison: Comparison, for_paper: PaperTable, folder: Path, drawing: Drawing | None = None
) -> None:
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    write_text(folder / "comparison.md", tables.markdown(comparison))
    write_text(folder / "comparison.csv", tables.comma_separated(comparison))
    write_text(folder / "comparison.tex", tables.latex(comparison))
    label = folder.resolve().name
    write_text(folder / "paper.tex", paper_files.latex(for_paper, notes(comparison), label))
    write_text(folder / "paper-tabular.tex", paper_files.tabular(for_paper) + "\n")
    write_text(folder / "paper-caption.tex", for_latex(for_paper.caption) + "\n")
    write_text(folder / "paper.md", paper_files.markdown(for_paper, notes(comparison)))
    if warning := paper_files.warning(for_paper):
        print(warning, file=sys.stderr)
    # A figure of an earlier table must not pass for one of this.
    for pattern in (f"{name}.{suffix}" for name in _FIGURES for suffix in ("png", "pdf")):
        for outdated in (folder / "figures").glob(pattern):
            outdated.unlink(missing_ok=True)
    figures = []
    wanted = charts(comparison)
    for chart, files in zip(wanted, (drawing or Drawing()).render(wanted), strict=True):
        name = re.sub(r"[^\w.-]", "_", chart.name)
        for suffix, content in files.items():
            with replacing(folder / "figures" / f"{name}.{suffix}") as file:
                file.write(content)
        figures.append((chart.caption, base64.b64encode(files["png"]).decode(), len(chart.panels)))
    page = _filled("page.html", comparison, paper=for_paper, figures=figures)
    write_text(folder / "report.html", page)
    print(f"Tables, figures and report.html are in {folder}")


def html_table(comparison: Comparison) -> str:
    """The full table with its caption and notes, for a notebook."""
    return _filled("table.html", comparison)


def _filled(template: str, comparison: Comparison, **others: object) -> str:
    import jinja2

    header, rows = tables.text_table(comparison)
    text = Path(__file__).with_name(template).read_text(encoding="utf-8")
    return jinja2.Template(text, autoescape=True).render(
        header=header,
        rows=rows,
        keys=len(comparison.columns),
        caption=caption(comparison),
        notes=notes(comparison),
        **others,
    )
