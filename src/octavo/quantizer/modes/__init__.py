"""The ways to quantize a layer."""
