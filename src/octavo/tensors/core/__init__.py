"""The tensor, its storage and conversions, and the compiled graphs that operations run."""
