"""Convolutions that are not a GEMM, and pooling."""
