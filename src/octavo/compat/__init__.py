"""ONNX Runtime's Python interface on octavo's sessions, and the switch to it."""
