"""GEMM and GEMV, which serve matrix products and, through im2col, convolutions."""
