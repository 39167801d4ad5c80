"""The layers of neural networks, other than matrix products and convolutions."""
