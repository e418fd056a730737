from typing import Any

from fa_runner.rules.dfa import DFA


class NoisyDFA(DFA):
    """Photonic DFA (Filipovich et al. 2022): h receives (eB + max|e| · n) / √width.

    B is uniform on (−1, 1), and n is normal. The default noise is that of the authors' README.
    """

    name = "noisyDFA"

    def __init__(self, **options: Any) -> None:
        defaults: dict[str, Any] = {
            "distribution": "uniform",
            "noise_mean": 0.03,
            "noise_std": 0.618,
        }
        super().__init__(**(defaults | options))

    def scale(self, width: int) -> float:
        return width**-0.5
