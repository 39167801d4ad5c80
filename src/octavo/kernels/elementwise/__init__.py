"""Kernels that evaluate expressions: pointwise, or with reductions along rows."""
