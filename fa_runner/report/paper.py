"""paper.tex and paper.md."""

import itertools
from collections.abc import Iterator, Sequence

from fa_runner.report.layout import Cell, PaperTable
from fa_runner.report.markup import for_latex, for_markdown

# LaTeX lets \@nodocument be \relax once a document has begun.
_OPENING = r"""% \input this file, with \usepackage{booktabs}, or compile it alone to see it.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\faRunnerEnd{}\else
  \documentclass{article}\usepackage{booktabs}\usepackage[landscape,margin=1cm]{geometry}
  \pagestyle{empty}\def\faRunnerEnd{\end{document}}\begin{document}\fi"""


def latex(table: PaperTable, notes: Sequence[str]) -> str:
    def cell(cell: Cell) -> str:
        text = for_latex(cell.text)
        text = rf"\textbf{{\boldmath {text}}}" if cell.best else text
        return text + r"\rlap{$^\dagger$}" * cell.incomplete

    body = [_line([*map(for_latex, names), *map(cell, cells)]) for names, cells in table.rows]
    return "\n".join(
        [
            _OPENING,
            *(f"% {note}" for note in notes),
            r"\begin{table}[t]",
            r"\centering",
            rf"\caption{{{for_latex(table.caption)}}}",
            r"\smallskip",
            rf"\begin{{tabular}}{{{'l' * len(table.stubs)}{'c' * len(table.headings)}}}",
            *(r"\toprule", *_headings(table), r"\midrule", *body, r"\bottomrule"),
            *(r"\end{tabular}", r"\end{table}", "\\faRunnerEnd\n"),
        ]
    )


def _headings(table: PaperTable) -> Iterator[str]:
    """Neighbouring columns share what they have in common above the last line."""
    for depth in range(1, len(table.headings[0])):
        cells, rules, start = [""] * len(table.stubs), [], len(table.stubs) + 1
        for shared, columns in itertools.groupby(heading[:depth] for heading in table.headings):
            count = len(list(columns))
            cells.append(rf"\multicolumn{{{count}}}{{c}}{{{for_latex(shared[-1])}}}")
            rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
            start += count
        yield _line(cells)
        yield "".join(rules)
    yield _line([*map(for_latex, (*table.stubs, *(heading[-1] for heading in table.headings)))])


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def markdown(table: PaperTable, notes: Sequence[str]) -> str:
    def cell(cell: Cell) -> str:
        text = for_markdown(cell.text)
        return (f"**{text}**" if cell.best else text) + "†" * cell.incomplete

    headings = [*table.stubs, *(", ".join(filter(None, parts)) for parts in table.headings)]
    rows = [[*map(for_markdown, names), *map(cell, cells)] for names, cells in table.rows]
    lines = [f"| {' | '.join(cells)} |" for cells in ([*map(for_markdown, headings)], *rows)]
    lines.insert(1, f"|{':--|' * len(table.stubs)}{'--:|' * len(table.headings)}")
    remarks = [f"- {for_markdown(note)}" for note in notes]
    return "\n".join([*lines, "", for_markdown(table.caption), *[""] * bool(notes), *remarks, ""])
