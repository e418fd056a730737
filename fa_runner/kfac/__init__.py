"""Kronecker-factored preconditioning that sits beside any rule."""
