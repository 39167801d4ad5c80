"""A simulator of more threads than the machine has. `python -m benchmarks.scaling` runs it."""
