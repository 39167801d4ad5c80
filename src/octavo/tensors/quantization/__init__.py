"""Making quantized tensors, choosing their parameters, and prepacking them as weights."""
