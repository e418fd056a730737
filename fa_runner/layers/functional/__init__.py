"""Weights that a model applies by a function, as in `x @ self.w`, and not by a layer module."""
