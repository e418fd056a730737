"""The best epoch's weights, gathered from the stages. Only the first rank's are whole and saved."""

from fa_runner.ranks import rank
from fa_runner.training.best import BestWeights, Record
from fa_runner.training.pipeline.state import DividedState
from fa_runner.training.setup.assembly import Assembly


class PipelineBestWeights(BestWeights):
    def __init__(self, parts: Assembly, divided: DividedState) -> None:
        super().__init__(parts)
        self._divided = divided

    def state(self, finished: bool) -> Record:
        """Before the end, the ranks save without meeting, so nothing can be gathered."""
        return super().state(finished) if finished else self._kept or _no_weights()

    def _scored(self) -> Record:
        rule = self._divided.whole("rule") if self._parts.rule.traits.has_own_prediction else None
        return {"best_model": self._divided.whole("model"), "best_rule": rule}

    def _copy_of(self, scored: Record) -> Record:
        return super()._copy_of(scored) if rank() == 0 else _no_weights()


def _no_weights() -> Record:
    return {"best_model": {}, "best_rule": None}
