"""The one read path (path.py), and its parts."""
