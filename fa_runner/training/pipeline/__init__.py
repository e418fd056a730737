"""Training with each part of the model on its own rank. `hooks/stage.py` computes one stage."""
