"""A job that cannot start is found before the first one trains."""

import pytest
import torch
from commands import QUICK
from torch import nn

SMALL = "model.hidden=[8]"
SEARCH = "search.trials=8"


def cautious(params, lr, **options):
    if lr > 1:
        raise ValueError("the rate is too high")
    return torch.optim.SGD(params, lr, **options)


class Seeded(nn.Sequential):
    """Under one seed in four, its first layer has the wrong size."""

    def __init__(self, outputs):
        inputs = 64 if torch.randint(4, ()) else 63
        super().__init__(nn.Flatten(), nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def unreduced(output, targets):
    return nn.functional.cross_entropy(output, targets, reduction="none")


def on_a_gpu(output, targets):
    raise RuntimeError("Expected all tensors to be on the same device")


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        (f"{SMALL} mode=SoftHebb mode.unsupervised_epochs=1 epochs=2,1", "epochs must be above"),
        (
            f"{SMALL} optimizer=sgd optimizer._target_={__name__}.cautious lr=0.1,2",
            "rate is too high",
        ),
        (f"model=custom model._target_={__name__}.Seeded seed=range(12)", "shapes cannot be"),
        (f"{SMALL} seed=0,1 loss={{_target_:{__name__}.unreduced}}", "the batch's mean loss"),
        (f"{SMALL} seed=0,1 loss={{_target_:{__name__}.on_a_gpu}}", "on the same device"),
        (f"{SMALL} seed=0,1 metric={{_target_:sklearn.metrics.f1_score}}", "Target is multiclass"),
        (f"{SMALL} mode=SoftHebb epochs=int(interval(1,9)) {SEARCH}", "epochs must be above"),
        (
            f"{SMALL} mode=SoftHebb epochs=int(interval(5,9)) {SEARCH} "
            "mode.unsupervised_epochs=int(interval(1,5))",
            "can try epochs=5 mode.unsupervised_epochs=5",
        ),
        (
            f"model=vit model.heads=4 model.width=int(interval(8,24)) {SEARCH}",
            "can try model.width",
        ),
    ],
)
def test_a_job_that_cannot_start_stops_the_sweep(fa_run, sweep, cause):
    assert cause in fa_run.error("-m", *sweep.split(), "dry_run=true")


def test_a_step_that_may_need_its_gpu_is_not_refused_on_a_login_node(fa_run):
    sweep = ("-m", SMALL, "seed=0,1", f"loss={{_target_:{__name__}.on_a_gpu}}", "device=cuda")
    outcome = fa_run(*sweep, "hydra/launcher=submitit_slurm", "dry_run=true")
    assert "2 jobs, all valid" in outcome.out


def test_a_dry_run_ends_with_what_each_step_holds_and_names_options_as_typed(fa_run):
    sweep = ("-m", "mode=BP,local", "mode.checkpoint=false,true", "seed=0,1", *QUICK)
    *lines, verdict = fa_run(*sweep, "dry_run=true").out.splitlines()
    assert verdict == "6 jobs, all valid. Nothing was trained."
    names = [line.partition(": a step holds ")[0] for line in lines if "a step holds" in line]
    assert [name.replace(" dataset=digits model=mlp", "") for name in names] == [
        "mode=BP mode.checkpoint=False",
        "mode=BP mode.checkpoint=True",
        "mode=local",
    ]
    step_bytes = fa_run("mode=local", *QUICK).result["cost"]["step_bytes"]
    assert lines[-1].endswith(f" {step_bytes / 2**20:.2g} MiB.")


def test_a_refusal_for_memory_names_a_setting_that_helps(fa_run):
    job = ("model=resnet20", "limits.memory_mb=30", "dry_run=true", *QUICK)
    assert "Lower batch_size" in fa_run.error(*job, "batch_size=1000")
    assert "all valid" in fa_run(*job, "batch_size=10").out
