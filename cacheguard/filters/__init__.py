"""Keeps requests for what does not exist away from the source: argument checks and Bloom filters."""
