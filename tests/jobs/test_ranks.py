"""On several ranks, the rules that DistributedDataParallel cannot serve."""

import pytest
from commands import QUICK, on_ranks, read_checkpoint, read_results
from nets import assert_same, in_zoo


@pytest.mark.parametrize(
    "rules",
    [
        "mode=PEPITA,FDFA,local,predsim mode.update_in_forward=true",
        *in_zoo(
            "mode=AugLocal,PCALM,ePC mode.rate=0.1", "mode=AugLocal mode.update_in_forward=true"
        ),
    ],
)
def test_rules_with_several_backward_or_forward_passes_average_their_own_gradients(
    fa_run, tmp_path, rules
):
    sweep = ["-m", *rules.split(), *QUICK]
    sweep += ["optimizer=sgd", "model.hidden=[16,16]", "batch_size=301"]
    assert [rank.wait().status for rank in on_ranks(2, *sweep)] == [0, 0]
    (folder,) = (tmp_path / "outputs").iterdir()
    for shared, alone in zip(read_results(folder), fa_run(*sweep).results, strict=True):
        # FDFA's noise and predsim's pairs of rows are each rank's own.
        tolerance = 1e-2 if shared["mode"] in ("FDFA", "predsim") else 1e-5
        assert_same(read_checkpoint(shared)["model"], read_checkpoint(alone)["model"], tolerance)
