"""Deleting what has been kept for as long as configured. See docs/reference/retention.md."""
