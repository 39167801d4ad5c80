"""Kernels that read images between their pixels."""
