"""On several ranks, the rules that DistributedDataParallel cannot serve."""

import pytest
from commands import LOOPBACK, QUICK, Process, free_port, read_checkpoint, read_results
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
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [Process(*sweep, RANK=rank, LOCAL_RANK=rank, **shared, **LOOPBACK) for rank in "01"]
    assert [rank.wait().status for rank in ranks] == [0, 0]
    (folder,) = (tmp_path / "outputs").iterdir()
    for shared, alone in zip(read_results(folder), fa_run(*sweep).results, strict=True):
        # FDFA's noise and predsim's pairs of rows are each rank's own.
        tolerance = 1e-2 if shared["mode"] in ("FDFA", "predsim") else 1e-5
        assert_same(read_checkpoint(shared)["model"], read_checkpoint(alone)["model"], tolerance)
