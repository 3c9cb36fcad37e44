"""Runs the Django shop without and with cacheguard, and measures both. Start it with scripts/demo."""
