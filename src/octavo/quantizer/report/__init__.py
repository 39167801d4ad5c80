"""Measure a quantized model against its float original, and say what was found."""
