"""Nodes of older opsets, in today's form."""
