"""Compiled programs: their plans, the plan cache, and their constants."""
