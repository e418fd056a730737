"""From what was typed to the checked settings of every job. Nothing here imports torch."""
