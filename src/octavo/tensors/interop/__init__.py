"""Tensors to and from NumPy, DLPack, PyTorch, files and text."""
