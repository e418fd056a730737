"""`fa_runner.compare` and `fa_runner.read`: what the commands do, for a notebook or a script."""
