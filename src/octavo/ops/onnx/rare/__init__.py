"""Operators that ONNX's conformance suite needs and models hardly use."""
