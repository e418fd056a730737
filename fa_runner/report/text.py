"""The order of values, and text made safe for a terminal, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from fa_runner.store.format import MODES


def title(key: str) -> str:
    return re.sub(r"\._(code|split|revision)_$", r" \1", key.removesuffix(".name"))


def order(key: str, value: Any) -> tuple[Any, ...]:
    """Numbers sort as numbers, also within text such as [200,200] or resnet110."""
    if key == "mode.name" and value in MODES:
        return 0, MODES.index(value)
    if isinstance(value, int | float):
        return 1, value
    if value is None:
        return (3,)
    pieces = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", str(value).rstrip("]"))
    return 2, [float(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


_SUPERSCRIPTS = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
_RAISED = str.maketrans("-0123456789", _SUPERSCRIPTS)
_LOWERED = str.maketrans(_SUPERSCRIPTS, "-0123456789")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "°": r"$^\circ$",
    "µ": r"$\mu$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "§": r"$^\mathsection$",
    "¶": r"$^\mathparagraph$",
    "−": "$-$",
    "–": "--",
}
_LATIN = (
    "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿ"
    "ĆćČčĚěŁłŃńŐőŒœŘřŚśŞşŠšŰűŹźŻżŽž‘’“”—…·"
)
_SMALL = (
    r"\alpha \beta \gamma \delta \epsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi o "
    r"\pi \rho \varsigma \sigma \tau \upsilon \phi \chi \psi \omega"
)
_CAPITAL = (
    r"A B \Gamma \Delta E Z H \Theta I K \Lambda M N \Xi O "
    r"\Pi P \Sigma T \Upsilon \Phi X \Psi \Omega"
)
_GREEK = {
    **dict(zip("αβγδεζηθικλμνξοπρςστυφχψω", _SMALL.split(), strict=True)),
    **dict(zip("ΑΒΓΔΕΖΗΘΙΚΛΜΝΞΟΠΡΣΤΥΦΧΨΩ", _CAPITAL.split(), strict=True)),
}


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def amount(value: float) -> str:
    """Three digits or more, and no exponent."""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}"


def typeset(text: str) -> str:
    """The numbers in a text as a paper prints them: −0.5 and 3×10⁻⁵."""
    text = re.sub(
        r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]\d+)\b",
        lambda number: f"{number[1]}×10{str(int(number[2])).translate(_RAISED)}",
        text,
    )
    return re.sub(r"(?<![\w)-])-(?=\d)", "−", text)


def for_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|~$&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def for_latex(text: str) -> str:
    escaped = "".join(map(_in_latex, unicodedata.normalize("NFC", one_line(text))))
    return re.sub(
        f"[{_SUPERSCRIPTS}]+", lambda run: f"$^{{{run[0].translate(_LOWERED)}}}$", escaped
    )


def _in_latex(character: str) -> str:
    """pdfLaTeX stops at a character that its default fonts lack, so that is given by its number."""
    base = unicodedata.normalize("NFD", character)[0]
    if character in _LATEX or base not in _GREEK:
        is_known = character.isascii() or character in _LATIN + _SUPERSCRIPTS
        return _LATEX.get(character, character if is_known else f"(U+{ord(character):04X})")
    return rf"$\acute{{{_GREEK[base]}}}$" if base != character else f"${_GREEK[base]}$"


def markdown_table(rows: Sequence[Sequence[str]], rule: str, caption: str, notes: list[str]) -> str:
    """The cells are Markdown already, and `rule` is the line below the header."""
    header, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    remarks = [f"- {for_markdown(note)}" for note in notes]
    if remarks:
        remarks.insert(0, "")
    return "\n".join([header, rule, *body, "", for_markdown(caption), *remarks, ""])


def latex_tabular(alignment: str, head: Iterable[str], body: Iterable[str]) -> str:
    rules = (r"\toprule", *head, r"\midrule", *body, r"\bottomrule")
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *rules, r"\end{tabular}"])
