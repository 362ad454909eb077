"""Deleting what has been kept for as long as configured. See docs/retention.md."""
