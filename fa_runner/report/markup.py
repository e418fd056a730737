"""Making any text safe in a terminal, Markdown and LaTeX."""

import re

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
    "δ": r"$\delta$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    "−": "$-$",
    "–": "--",
}


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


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
    escaped = "".join(_LATEX.get(character, character) for character in one_line(text))
    return re.sub(
        f"[{_SUPERSCRIPTS}]+", lambda run: f"$^{{{run[0].translate(_LOWERED)}}}$", escaped
    )
