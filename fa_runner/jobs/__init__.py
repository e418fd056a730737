"""Running the jobs of a sweep, and keeping a record of each."""
