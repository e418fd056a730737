"""How each rule's line is drawn."""

import itertools
from collections.abc import Mapping
from typing import Any

# The palettes of Okabe and Ito and of Paul Tol. No nineteen colours are distinct to every eye,
# so each rule has its own marker too, and the rules that came later have hollow ones.
LOOKS = {
    "BP": ("#000000", "o", True),
    "FA": ("#0072B2", "s", True),
    "DFA": ("#D55E00", "^", True),
    "sDFA": ("#E69F00", "v", True),
    "DRTP": ("#009E73", "D", True),
    "noisyDFA": ("#CC79A7", "*", True),
    "uSF": ("#56B4E9", "<", True),
    "frSF": ("#332288", ">", True),
    "brSF": ("#44AA99", "p", True),
    "KP": ("#882255", "P", True),
    "WM": ("#999933", "h", True),
    "DKP": ("#AA4499", "X", True),
    "F3": ("#117733", "d", True),
    "NDFA": ("#661100", "^", False),
    "FDFA": ("#EE3377", "s", False),
    "PEPITA": ("#7755EE", "o", False),
    "local": ("#66AA00", "v", False),
    "predsim": ("#225555", "D", False),
    "shallow": ("#999999", "x", True),
}
_OTHER_COLOURS = ("#CC6677", "#DDCC77", "#6699CC", "#997700", "#BBCC33")
_OTHER_MARKERS = ("+", "1", "2", "3", "4", "|")
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 4)))


def styles(modes: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """By label, from each label's mode. Lines of one rule differ in their dashes, then in size."""
    own = sorted(set(modes.values()) - set(LOOKS))
    colours, markers = itertools.cycle(_OTHER_COLOURS), itertools.cycle(_OTHER_MARKERS)
    looks = LOOKS | {mode: (next(colours), next(markers), True) for mode in own}
    counts = {mode: itertools.count() for mode in modes.values()}
    found = {}
    for label, mode in modes.items():
        colour, marker, filled = looks[mode]
        lap, dashes = divmod(next(counts[mode]), len(_DASHES))
        found[label] = {
            "color": colour,
            "marker": marker,
            "markerfacecolor": colour if filled else "white",
            "markersize": 4 + 2 * lap,
            "linestyle": _DASHES[dashes],
            "linewidth": 1.3 + 0.7 * lap,
        }
    return found
