"""One-node models for the operator benchmark."""
