"""Attention and recurrent modules, whose fused kernels would hide their weights from hooks."""
