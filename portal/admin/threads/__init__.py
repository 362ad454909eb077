"""Threads: where each one is, why, and steering it."""
