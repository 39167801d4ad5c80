"""Kernels that choose the best few of many: TopK and NonMaxSuppression."""
