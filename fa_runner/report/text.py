"""The order of values, and text made safe for a terminal, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from pylatexenc.latexencode import get_builtin_uni2latex_dict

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
    "←": r"$\leftarrow$",
    "→": r"$\rightarrow$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "Υ": r"$\Upsilon$",
}
# Half of pylatexenc's commands need a package or another font encoding. These need neither.
_PLAIN_COMMANDS = frozenset(
    re.findall(
        r"\w+",
        """
        AE H L O OE ae c i l o oe r ss u v acute ensuremath mathbf mathit mathsf mathtt
        alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau
        upsilon phi chi psi omega varepsilon vartheta varpi varrho varsigma varphi
        Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega
        Leftarrow Rightarrow Leftrightarrow leftrightarrow longleftarrow longrightarrow mapsto
        nearrow searrow updownarrow rightleftharpoons
        Vert angle approx bullet cap cdot cdots circ cong cup diamond ell equiv exists forall geq
        gg hbar in infty int langle lceil leq lfloor ll mid mp nabla neq not notin odot ominus
        oplus oslash otimes parallel partial perp prod propto rangle rceil rfloor sim simeq sqrt
        star subset subseteq sum supset supseteq top vee wedge
        textbullet textcopyright textdiv textellipsis textemdash texteuro textonehalf
        textonequarter textperiodcentered textperthousand textquotedblleft textquotedblright
        textquoteleft textquoteright textregistered textsterling texttrademark
        """,
    )
)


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
    """pdfLaTeX stops at a character that its default fonts lack, so that is given by its number."""
    escaped = "".join(_in_latex(it) or f"(U+{ord(it):04X})" for it in _characters(text))
    return re.sub(
        f"[{_SUPERSCRIPTS}]+", lambda run: f"$^{{{run[0].translate(_LOWERED)}}}$", escaped
    )


def lacking_in_latex(text: str) -> list[str]:
    return [it for it in dict.fromkeys(_characters(text)) if not _in_latex(it)]


def _characters(text: str) -> str:
    return unicodedata.normalize("NFC", one_line(text))


def _in_latex(character: str) -> str | None:
    if character in _LATEX or character.isascii() or character in _SUPERSCRIPTS:
        return _LATEX.get(character, character)
    if unicodedata.name(character, "").startswith("MATHEMATICAL ITALIC SMALL"):
        character = unicodedata.normalize("NFKC", character)
        if character.isascii():
            return f"${character}$"
    code = get_builtin_uni2latex_dict().get(ord(character))
    # The entry for ɛ lacks the math mode that it needs.
    if code in (None, r"\varepsilon") or not _PLAIN_COMMANDS.issuperset(
        re.findall(r"\\([A-Za-z]+)", code)
    ):
        return None
    return f"{{{code}}}"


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
