"""The guarded read. reader.py, search.py and loader.py hold the path; the other modules are its parts."""
