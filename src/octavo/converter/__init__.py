"""A quantized PyTorch module as an ONNX or `.octavo` file."""
