"""Operators that create, index and rearrange tensors."""
