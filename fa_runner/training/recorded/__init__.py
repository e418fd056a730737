"""The step with no Python in it, which can be compiled, captured, and batched over runs."""
