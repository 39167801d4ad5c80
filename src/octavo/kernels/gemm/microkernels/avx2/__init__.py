"""Exact 8-bit GEMM without a dot product instruction, as on AVX2 and Skylake's AVX-512."""
