"""Kernel generators: GEMM, convolution, attention, elementwise, indexing and others."""
