"""What the taps of a finished run hold: a linear probe's score, the rank, dead units and the CKA.

Memory is bounded three ways: by the number of rows, by pooling each tap to a fixed width, and by
taking the taps in groups.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn import linear_model, metrics, pipeline, preprocessing
from torch import Tensor

from fa_runner.config.settings import checked
from fa_runner.data.batches import Split
from fa_runner.data.source import IGNORED
from fa_runner.data.transforms import Scaling
from fa_runner.errors import SetupError
from fa_runner.graph.ports import hook_port
from fa_runner.hooks.attach import attach
from fa_runner.jobs.load_model import give_own_prediction, trained_model
from fa_runner.models.sequences import at_last
from fa_runner.planning.taps import Tap
from fa_runner.rules.tap_rule import Pooled, Site, TapRule
from fa_runner.store.checkpoints import read_checkpoint
from fa_runner.store.runs import Run
from fa_runner.streams import seed_global_streams, stream
from fa_runner.training.setup.data import data_of_run
from fa_runner.training.setup.memory import measure_activations
from fa_runner.training.setup.model import give_logits
from fa_runner.training.tasks import LARGE_VOCABULARY

TRAIN_ROWS = 10_000
TEST_ROWS = 5_000
WIDTH = 1024
_TAPS_AT_ONCE = 8
_BATCH_BYTES = 2**26
_PENALTIES = np.logspace(-1, 5, 7)


def backprop_for(run: Run, runs: Sequence[Run]) -> Run | None:
    """The BP run of the same seed, data and model. Of several, the best on validation."""

    def setting(one: Run) -> object:
        shared = ("data", "model.", "dataset.", "val_fraction", "subset")
        return one.seed, {k: v for k, v in one.settings.items() if k.startswith(shared)}

    if run.settings["mode.name"] == "BP":
        return run
    alike = [it for it in runs if it.settings["mode.name"] == "BP" and setting(it) == setting(run)]
    return max(alike, key=lambda it: it.scoring.score.merit(it.score("val") or 0), default=None)


def probe(run: Run, backprop: Run | None, data_dir: str | None) -> dict[str, Any]:
    own = _Network(run, data_dir)
    other = own if backprop is run else backprop and _Network(backprop, data_dir, run)
    if other and other.test_share != own.test_share:  # one has the split of its init_from
        other = None
    found = {}
    for start in range(0, len(own.taps), _TAPS_AT_ONCE):
        names = list(own.taps)[start : start + _TAPS_AT_ONCE]
        train, test = (own.features(names, split) for split in ("train", "test"))
        theirs = test if other is own else other and other.features(names, "test")
        for name in names:
            found[name] = {
                "score": linear_score(train[name], test[name], run.scoring.task),
                "rank": effective_rank(test[name].rows),
                "dead": test[name].dead_share,
                "cka": linear_cka(test[name].rows, theirs[name].rows) if theirs else None,
                "rows": len(test[name].rows),
            }
    return found


@dataclass
class Features:
    """One tap's, over a split."""

    parts: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # rows and their targets
    extremes: list[Tensor] = field(default_factory=list)  # of each unit, before any pooling

    @property
    def rows(self) -> Tensor:
        return torch.cat([rows for rows, _ in self.parts])

    @property
    def targets(self) -> Tensor:
        return torch.cat([targets for _, targets in self.parts])

    @property
    def dead_share(self) -> float:
        """Of the units, or a map's channels, whose activity is the same for all samples."""
        least, most = torch.stack(self.extremes).aminmax(dim=0)
        return float((most - least <= 1e-6).float().mean())


def linear_score(train: Features, test: Features, task: str) -> float:
    """Accuracy or F1 in percent, or R². The penalty is chosen by leaving out training rows."""
    has_amounts = task == "regression"
    wanted, given = (
        it.targets.flatten(1) if it.targets.ndim > 1 else it.targets for it in (train, test)
    )
    ridge = (linear_model.RidgeCV if has_amounts else linear_model.RidgeClassifierCV)(_PENALTIES)
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), ridge)
    predicted = fitted.fit(train.rows.double().numpy(), wanted.numpy()).predict(test.rows.numpy())
    if has_amounts:
        return float(metrics.r2_score(given.numpy(), predicted))
    if task == "multilabel":
        return 100 * float(metrics.f1_score(given.numpy(), predicted, average="micro"))
    return 100 * float(metrics.accuracy_score(given.numpy(), predicted))


def effective_rank(rows: Tensor) -> float:
    """The exponential of the entropy of the singular values' shares (Roy and Vetterli 2007)."""
    values = torch.linalg.svdvals(_centred(rows))
    return math.exp(torch.special.entr(values / values.sum()).sum()) if values.any() else 0.0


def linear_cka(first: Tensor, second: Tensor) -> float:
    """From the unbiased HSIC, so it is about 0 for unrelated rows, however few.

    It is NaN for fewer than four rows, and if either never varies.
    """
    if len(first) < 4:
        return math.nan
    a = _centred(first)
    b = _centred(second)
    return float(_hsic(a, b) / (_hsic(a, a) * _hsic(b, b)).sqrt())


def _hsic(a: Tensor, b: Tensor) -> Tensor:
    """Song et al.'s estimator for centred rows and linear kernels, times n(n − 3)."""
    n = len(a)
    # The kernels' diagonals
    own_a = a.square().sum(1)
    own_b = b.square().sum(1)
    products = (a.T @ b).square().sum() - n / (n - 2) * (own_a @ own_b)
    return products + own_a.sum() * own_b.sum() / ((n - 1) * (n - 2))


def _centred(rows: Tensor) -> Tensor:
    return rows.double() - rows.double().mean(0)


class _OnlyTaps(TapRule):
    """Attached only to have the taps found."""

    def signal(self, visit: Any) -> None:
        return None


class _Network:
    """A run's model and data. Its taps are those of the settings of `tapped_as`."""

    def __init__(self, run: Run, data_dir: str | None, tapped_as: Run | None = None) -> None:
        checkpoint = read_checkpoint(run.folder)
        config = checkpoint["config"] | {"init_from": None, "epochs": 1}
        settings = checked(config | ({"data_dir": data_dir} if data_dir else {}))
        if checkpoint["task"] == "positions" and checkpoint["outputs"] >= LARGE_VOCABULARY:
            raise SetupError(
                f"A probe has too few rows to learn {checkpoint['outputs']:,} classes."
            )
        data = data_of_run(settings, checkpoint)
        data = data.scaled_by(
            Scaling.from_checkpoint(checkpoint), checkpoint["encoding"].get("targets")
        )
        self._splits = data.split(settings.seed, torch.device("cpu"))
        self._per_position = data.per_position
        self._model = trained_model(checkpoint)
        example = self._splits.train.head(4 if data.input_shape[0] == 3 else 3)[0]
        give_logits(self._model, settings, data.outputs)
        self._padded = data.padded
        self.test_share = data.holdout.test
        mode = (tapped_as or run).result["config"]["mode"]
        placing = {key: mode[key] for key in ("taps", "tap_position", "output", "backprop")}
        self._rule = attach(self._model, _OnlyTaps, example=example, inner="BP", **placing)
        self.taps = {tap.name: tap for tap in self._rule.plan.taps}
        if not self.taps:
            raise SetupError("The model has no hidden layer.")
        self._batch_size = max(
            1, min(500, _BATCH_BYTES // measure_activations(self._model, example).total)
        )
        if checkpoint["own_prediction"]:  # whose pass may differ from the model's own
            self._rule.remove()
            give_own_prediction(self._model, checkpoint)
        self._model.eval()

    def features(self, names: list[str], split_name: str) -> dict[str, Features]:
        found = {name: Features() for name in names}
        seen = dict[str, list[Tensor]]()

        def keep(name: str, activity: Tensor) -> Tensor:
            seen.setdefault(name, []).append(activity.detach().clone())
            return activity

        taps = [self.taps[name] for name in names]
        most = TRAIN_ROWS if split_name == "train" else TEST_ROWS
        with ExitStack() as stack:
            # A tap after a function is found only while autograd is on.
            stack.enter_context(torch.set_grad_enabled(any(tap.port.call for tap in taps)))
            stack.enter_context(self._rule.passes.observing())
            for tap in taps:
                stack.callback(hook_port(self._model, tap.port, partial(keep, tap.name)).remove)
            for inputs, targets in self._batches(getattr(self._splits, split_name), most):
                seen.clear()
                self._model(inputs)
                real = inputs != IGNORED if self._padded else None
                for tap in taps:
                    self._add(found[tap.name], tap, tap.joined(seen[tap.name]), targets, real)
        return found

    def _batches(self, split: Split, rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The same samples for every run on this split."""
        seed_global_streams(0, "probes")
        positions = split.head(1)[1].shape[1] if self._per_position else 1
        order = torch.randperm(len(split), generator=stream(0, "probes"))
        return split.batches(order[: max(2, rows // positions)].split(self._batch_size))

    def _add(
        self, features: Features, tap: Tap, activity: Tensor, targets: Tensor, real: Tensor | None
    ) -> None:
        if tap.sequence:
            activity = activity.movedim(tap.batch_axis, 0).flatten(1, -2)
            units = activity.flatten(0, 1)
        else:
            units = activity.movedim(1, -1).flatten(0, -2)
        if self._per_position:
            rows = units
            targets = targets.flatten(0, 1)
            if not targets.is_floating_point():
                rows = rows[targets != IGNORED]
                targets = targets[targets != IGNORED]
        elif tap.sequence:  # a recurrent net is read at its last position, and others by their mean
            if real is None:
                rows = torch.cat([activity.mean(1), activity[:, -1]], 1)
            else:
                mean = (activity * real[..., None]).sum(1) / real.sum(1, keepdim=True)
                rows = torch.cat([mean, at_last(activity, real)], 1)
                units = activity[real]
        else:
            rows = Pooled(Site(tap.name, tap.units, 0), WIDTH)(activity)
        features.parts.append((rows[:, :: math.ceil(rows.shape[1] / (4 * WIDTH))].clone(), targets))
        features.extremes += units.aminmax(dim=0)
