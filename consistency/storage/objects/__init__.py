"""Threads as objects in an S3-compatible store. Nothing here needs Django settings."""
