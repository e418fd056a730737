"""Under torchrun, the rules that DistributedDataParallel cannot serve."""

import socket
import subprocess
import sys

from commands import ONE_THREAD, QUICK, read_checkpoint, read_results
from nets import assert_same


def test_rules_with_several_backward_or_forward_passes_average_their_own_gradients(
    fa_run, tmp_path
):
    sweep = ["-m", "mode=PEPITA,FDFA,local,predsim", "mode.update_in_forward=true", *QUICK]
    sweep += ["optimizer=sgd", "model.hidden=[16,16]", "batch_size=301"]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "fa_runner"]
    environment = {**ONE_THREAD, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run([*torchrun, *sweep], env=environment, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "outputs").iterdir()
    for shared, alone in zip(read_results(folder), fa_run(*sweep).results, strict=True):
        # FDFA's noise and predsim's pairs of rows are each rank's own.
        tolerance = 1e-5 if shared["mode"] in ("PEPITA", "local") else 1e-2
        assert_same(read_checkpoint(shared)["model"], read_checkpoint(alone)["model"], tolerance)
