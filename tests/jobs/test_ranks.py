"""On several ranks, the rules that DistributedDataParallel cannot serve."""

from commands import LOOPBACK, QUICK, Process, free_port, read_checkpoint, read_results
from nets import assert_same


def test_rules_with_several_backward_or_forward_passes_average_their_own_gradients(
    fa_run, tmp_path
):
    sweep = ["-m", "mode=PEPITA,FDFA,local,predsim", "mode.update_in_forward=true", *QUICK]
    sweep += ["optimizer=sgd", "model.hidden=[16,16]", "batch_size=301"]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [Process(*sweep, RANK=rank, LOCAL_RANK=rank, **shared, **LOOPBACK) for rank in "01"]
    assert [rank.wait().status for rank in ranks] == [0, 0]
    (folder,) = (tmp_path / "outputs").iterdir()
    for shared, alone in zip(read_results(folder), fa_run(*sweep).results, strict=True):
        # FDFA's noise and predsim's pairs of rows are each rank's own.
        tolerance = 1e-5 if shared["mode"] in ("PEPITA", "local") else 1e-2
        assert_same(read_checkpoint(shared)["model"], read_checkpoint(alone)["model"], tolerance)
