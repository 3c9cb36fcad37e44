"""Policies, the rules that pick one, settings, codecs, and arguments as text."""
