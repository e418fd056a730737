"""From run folders to tables and plots. Needs neither torch nor W&B."""
