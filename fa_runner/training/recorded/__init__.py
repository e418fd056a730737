"""A step that is recorded once as a graph, for stacks, `compile` and long runs on a CPU."""
