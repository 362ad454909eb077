"""Periodic jobs that any worker may do. `jobs.py` lists them, each with its interval."""
