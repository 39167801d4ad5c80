"""Arithmetic, logic, reductions and linear algebra."""
