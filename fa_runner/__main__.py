"""The start of `fa-run`. `python -m fa_runner` is the same, in the form that torchrun starts."""

import os
import platform
import sys

_RESTARTED = "FA_RUNNER_RESTARTED"


def main() -> int:
    if platform.libc_ver()[0] == "glibc" and _is_whole_program() and _RESTARTED not in os.environ:
        _restart_without_malloc_cache()
    limit_spinning()
    # Arrow's own pool reserves a gigabyte for the smallest table, which `ulimit -d` counts.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    from fa_runner.cli import run

    return run.main()


def limit_spinning() -> None:
    """After an operation, OpenMP's idle threads would keep their cores busy for milliseconds.

    That slows MeZO's own threads, and any other job. OpenMP reads this as torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _is_whole_program() -> bool:
    """Under a debugger, a profiler or a notebook, a restart would start that again."""
    *options, program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    return program in (sys.argv[0], "fa_runner") and all(it.startswith("-") for it in options)


def _restart_without_malloc_cache() -> None:
    """glibc's cache of small blocks splits freed memory into pieces that no tensor can use again.

    That takes up to half of what a rule saves. The cache can be switched off only at the start.
    """
    tunables = ["glibc.malloc.tcache_count=0", os.environ.get("GLIBC_TUNABLES")]  # the last wins
    changes = {"GLIBC_TUNABLES": ":".join(filter(None, tunables)), _RESTARTED: "1"}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | changes)


if __name__ == "__main__":
    sys.exit(main())
