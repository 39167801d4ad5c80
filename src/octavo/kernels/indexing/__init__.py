"""Kernels that gather, scatter, count and scan."""
