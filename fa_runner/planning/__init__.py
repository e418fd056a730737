"""Deciding from the dry run which signal every weight gets. Nothing here changes the model."""
