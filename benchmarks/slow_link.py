"""python -m benchmarks.slow_link

The pipelines of `make bench` between two hosts, with 20 ms of delay in each direction. The hosts
are network namespaces of this machine, so it needs root, and Debian's iproute2, vde-switch and
vde-wirefilter.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.pipelines import IN_PIPELINE, SHARED, against_1f1b, timed_runs, workloads

DELAY_MS = 20
ADDRESSES = ("10.77.0.1", "10.77.0.2")
HOSTS = [f"fa-runner-{os.getpid()}-{name}" for name in ("first", "second")]
BETWEEN = f"fa-runner-{os.getpid()}-between"


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


def start(namespace: str, *words: str, **options) -> subprocess.Popen:
    return subprocess.Popen(["ip", "netns", "exec", namespace, *words], **options)


@contextmanager
def two_hosts(folder: Path) -> Iterator[None]:
    """Each has one tap device, and wirefilter delays all that passes between the two."""
    with ExitStack() as undo:
        for namespace in (*HOSTS, BETWEEN):
            ip("netns", "add", namespace)
            undo.callback(ip, "netns", "delete", namespace)
        switch = str(folder / "switch")
        programs = [
            ("vde_switch", "--hub", "--tap", "tap0", "--sock", switch),
            ("wirefilter", "-v", f"{switch}:tap://tap1", "-d", str(DELAY_MS)),
        ]
        for words in programs:
            process = start(BETWEEN, *words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            undo.callback(process.kill)
            time.sleep(1)
        for number, (host, address) in enumerate(zip(HOSTS, ADDRESSES, strict=True)):
            ip("-n", BETWEEN, "link", "set", f"tap{number}", "netns", host)
            ip("-n", host, "address", "add", f"{address}/24", "dev", f"tap{number}")
            for device in (f"tap{number}", "lo"):
                ip("-n", host, "link", "set", device, "up")
        yield


@contextmanager
def on_both_hosts(*arguments: str) -> Iterator[list[subprocess.Popen]]:
    """The ranks end with the block, since a namespace lasts as long as a process in it."""
    processes = []
    with ExitStack() as undo:
        for number, host in enumerate(HOSTS):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            torchrun += [f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}"]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": f"tap{number}"}
            words = (*torchrun, "-m", "fa_runner", *arguments)
            process = start(host, *words, env=environment, stdout=subprocess.DEVNULL)
            undo.callback(process.wait)
            undo.callback(process.terminate)  # which torchrun passes on to its rank
            processes.append(process)
        yield processes


def exit_on_signal(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleanup short
    sys.exit(128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, exit_on_signal)
    print("| What | Measured | Target | | Detail |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, two_hosts(folder := Path(name)):
        for title, workload in workloads(folder).items():
            output = folder / title
            arguments = (*SHARED, *workload, *IN_PIPELINE, f"output_dir={output}")
            with on_both_hosts(*arguments) as processes:
                if any([process.wait() for process in processes]):  # noqa: C419
                    sys.exit("A rank has failed.")
            against_1f1b(title, timed_runs(output), target=2)


if __name__ == "__main__":
    main()
