"""The paper's table as LaTeX, at a width that fits its page, and as Markdown."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fa_runner.report.paper import Cell, PaperTable
from fa_runner.report.text import (
    for_latex,
    for_markdown,
    lacking_in_latex,
    latex_tabular,
    markdown_table,
)

# LaTeX lets \@nodocument be \relax once a document has begun.
_OPENING = r"""% \input this file, with \usepackage{booktabs}, or compile it alone to see it.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\faRunnerEnd{}\else
  \documentclass{article}\usepackage{booktabs}\usepackage[landscape,margin=1cm]{geometry}
  \pagestyle{empty}\def\faRunnerEnd{\end{document}}\begin{document}\fi"""

# In points: a column of a two-column article, and the text of a one-column conference paper.
_COLUMN = 229
_PAGE = 397
_PAGE_HEIGHT = 550
_LINE = 12
_PADDING = 12  # between two columns
_TIGHT_PADDING = 8
_FOOTNOTE_SIZE = 0.85  # of the width of 10-point type
_HEADING = 12  # letters in a line of a long heading


def latex(table: PaperTable, notes: list[str], name: str) -> str:
    """Its label is tab:<name>."""
    label = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "comparison"
    fits_column = _width(table) <= _COLUMN and _height(table, _COLUMN) <= _PAGE_HEIGHT
    environment = "table" if fits_column else "table*"
    lines = [_OPENING, *(f"% {note}" for note in notes), rf"\begin{{{environment}}}[t]"]
    lines += [r"\centering", rf"\caption{{{for_latex(table.caption)}}}", rf"\label{{tab:{label}}}"]
    lines.append(r"\smallskip")
    return "\n".join([*lines, tabular(table), rf"\end{{{environment}}}", "\\faRunnerEnd\n"])


def tabular(table: PaperTable) -> str:
    """Without a float or a caption, and in small type if it needs that."""
    parts = "\n\\par\\medskip\n".join(map(_tabular, _parts(table)))
    if _width(table) <= _PAGE and _height(table, _PAGE) <= _PAGE_HEIGHT:
        return parts
    small = rf"\footnotesize\setlength{{\tabcolsep}}{{{_TIGHT_PADDING // 2}pt}}"
    return f"{{{small}\n{parts}\\par}}"


def warning(table: PaperTable) -> str:
    """About the signs that LaTeX cannot print, if there are any."""
    lines = [table.stubs, *table.headings, *(names for names, _ in table.rows)]
    signs = lacking_in_latex(" ".join([*itertools.chain(*lines), table.caption]))
    if not signs:
        return ""
    written = ", ".join(f"{sign} as {for_latex(sign)}" for sign in signs)
    return f"paper.tex has {written}, for lack of a sign in plain LaTeX. --rename changes a name."


def _parts(table: PaperTable) -> list[PaperTable]:
    """Columns that do not fit even in small type go on below, in parts of about equal size.

    Columns under one heading stay together, unless they alone are too wide.
    """
    count = len(table.headings)
    by_level = [[start - len(table.stubs) for _, start, _ in level] for level in _spans(table)]
    for starts in (*by_level, list(range(count))):
        for pieces in range(1, len(starts) + 1):
            cuts = [*starts[:: -(-len(starts) // pieces)], count]
            parts = [_slice(table, slice(*ends)) for ends in itertools.pairwise(cuts)]
            if all(_width(part, _FOOTNOTE_SIZE, _TIGHT_PADDING) <= _PAGE for part in parts):
                return parts
    return parts


def _slice(table: PaperTable, columns: slice) -> PaperTable:
    rows = [(names, cells[columns]) for names, cells in table.rows]
    return replace(table, headings=table.headings[columns], rows=rows)


def _width(table: PaperTable, size: float = 1.0, padding: int = _PADDING) -> float:
    """An estimate in points, on the wide side."""
    lines = [[_text_width(text) for text in line] for line in _last_heading_lines(table)]
    for names, cells in table.rows:
        figures = (_text_width(cell.text + cell.symbols[1:], cell.best) for cell in cells)
        lines.append([*map(_text_width, names), *figures])
    widths = [max(column) * size + padding for column in zip(*lines, strict=True)]
    for text, start, count in (span for level in _spans(table) for span in level):
        lacking = _text_width(text) * size + padding - sum(widths[start : start + count])
        widths[start + count - 1] += max(0, lacking)
    return sum(widths)


def _height(table: PaperTable, width: float) -> float:
    """In points, with its caption set to this width."""
    lines = len(table.rows) + len(table.headings[0]) + _text_width(table.caption) / width
    return _LINE * (lines + 4)  # with the rules and the space around them


def _text_width(text: str, bold: bool = False) -> float:
    """In Computer Modern at 10 points."""

    def width(character: str) -> float:
        if character in " .,:;'()-[]ijltfrI":
            return 3.5
        if character in "MWm%":
            return 9.5
        if character.isdigit():
            return 5.0
        if character.isascii():
            return 7.5 if character.isupper() or character == "w" else 5.3
        return 48.0 if lacking_in_latex(character) else 7.8

    return sum(map(width, text)) * (1.15 if bold else 1)


def _tabular(table: PaperTable) -> str:
    def cell(cell: Cell) -> str:
        text = for_latex(cell.text)
        text = rf"\textbf{{\boldmath {text}}}" if cell.best else text
        symbols = for_latex(cell.symbols)
        # One symbol fits between two columns, and leaves the figures in line.
        return text + (rf"\rlap{{{symbols}}}" if len(cell.symbols) == 1 else symbols)

    body = [_line([*map(for_latex, names), *map(cell, cells)]) for names, cells in table.rows]
    alignment = "l" * len(table.stubs) + "c" * len(table.headings)
    return latex_tabular(alignment, _headings(table), body)


def _spans(table: PaperTable) -> Iterator[list[tuple[str, int, int]]]:
    """For each line above the last: what neighbours share, their first column, and their number."""
    for depth in range(1, len(table.headings[0])):
        level = []
        start = len(table.stubs)
        for shared, columns in itertools.groupby(heading[:depth] for heading in table.headings):
            count = len(list(columns))
            level.append((shared[-1], start, count))
            start += count
        yield level


def _last_heading_lines(table: PaperTable) -> list[Sequence[str]]:
    """Long headings are wrapped, or a few columns would not fit on a page."""
    last = [*table.stubs, *(heading[-1] for heading in table.headings)]
    if len(last) <= 2:
        return [last]
    wrapped = [
        textwrap.wrap(text, _HEADING, break_long_words=False, break_on_hyphens=False) or [""]
        for text in last
    ]
    height = max(map(len, wrapped))
    return list(zip(*([""] * (height - len(lines)) + lines for lines in wrapped), strict=True))


def _headings(table: PaperTable) -> Iterator[str]:
    for level in _spans(table):
        cells = [rf"\multicolumn{{{count}}}{{c}}{{{for_latex(text)}}}" for text, _, count in level]
        yield _line([""] * len(table.stubs) + cells)
        yield "".join(rf"\cmidrule(lr){{{start + 1}-{start + count}}}" for _, start, count in level)
    for line in _last_heading_lines(table):
        yield _line([*map(for_latex, line)])


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def markdown(table: PaperTable, notes: list[str]) -> str:
    def cell(cell: Cell) -> str:
        text = for_markdown(cell.text)
        return (f"**{text}**" if cell.best else text) + cell.symbols

    rows = [[*map(for_markdown, names), *map(cell, cells)] for names, cells in table.rows]
    rule = f"|{':--|' * len(table.stubs)}{'--:|' * len(table.headings)}"
    return markdown_table([[*map(for_markdown, table.header)], *rows], rule, table.caption, notes)
