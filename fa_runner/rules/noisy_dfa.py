from typing import Any

from fa_runner.rules.dfa import DFA


class NoisyDFA(DFA):
    """Photonic DFA (Filipovich et al. 2022): h receives (eB + max|e| · n) / √width.

    B is uniform on (−1, 1), and n is normal. The default noise is that of the authors' README.
    """

    name = "noisyDFA"

    def __init__(
        self,
        *,
        distribution: Any = "uniform",
        noise_mean: float = 0.03,
        noise_std: float = 0.618,
        **options: Any,
    ) -> None:
        super().__init__(
            distribution=distribution, noise_mean=noise_mean, noise_std=noise_std, **options
        )

    def scale(self, width: int) -> float:
        return width**-0.5
