"""Text generation with decoder models."""
