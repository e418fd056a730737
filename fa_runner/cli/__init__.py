"""The commands. This is the only code that sees Hydra and a DictConfig."""
