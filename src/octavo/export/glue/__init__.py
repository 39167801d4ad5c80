"""The C interface around a plan's entry point.

It is written in the kernel language, so that an object file needs no C compiler. It knows a model
only through the constant records of `records`.
"""
