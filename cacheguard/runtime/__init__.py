"""Sync and async I/O, threads, the clock, per-process state and counters."""
