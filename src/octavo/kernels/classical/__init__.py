"""Kernels for tree ensembles, support vector machines and categories."""
