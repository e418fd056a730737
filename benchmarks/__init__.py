"""`make bench`. docs/performance.md gives the results and the method."""
