"""Runs, from acceptance to their final status."""
