"""The structure of a model, as one forward pass shows it."""
