"""Real libraries that sit on ONNX Runtime, run unedited on it and on octavo."""
