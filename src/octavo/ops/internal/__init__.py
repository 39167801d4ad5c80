"""Operators of the `octavo` domain that several spellings come down to, and that have kernels."""
