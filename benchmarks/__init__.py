"""`make bench`. docs/performance.md gives the results and the method."""

from fa_runner.__main__ import limit_spinning

limit_spinning()  # as fa-run does, before torch is imported
