"""Producers and workers together, for minutes. See `python -m benchmarks.sustained --help`."""
