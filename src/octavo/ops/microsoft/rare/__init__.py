"""Operators that few models use, which ONNX Runtime runs on CPUs."""
