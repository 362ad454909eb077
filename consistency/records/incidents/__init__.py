"""Counts of what goes wrong with locks, for the dashboards."""
