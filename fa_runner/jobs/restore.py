"""Getting the trained model back from a run's folder."""

from os import PathLike
from pathlib import Path

from torch import nn

from fa_runner.config.schema import checked
from fa_runner.jobs.run_folder import read_checkpoint
from fa_runner.streams import global_streams_restored
from fa_runner.training.assembly import build_model


def load_model(run_folder: str | PathLike[str]) -> nn.Module:
    """The model of the epoch that the result reports: on the CPU, in eval mode, with no rule.

    This imports and calls the run's `model._target_`, so load only folders that you trust.
    """
    checkpoint = read_checkpoint(Path(run_folder))
    with global_streams_restored(checkpoint["input_factor"].device):
        model = build_model(
            checked(checkpoint["config"]), checkpoint["input_shape"], checkpoint["outputs"]
        )
    model.load_state_dict(checkpoint["best_model"])
    return model.eval()
