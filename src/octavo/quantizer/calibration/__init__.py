"""Samples, and what they show about a model's activations."""
