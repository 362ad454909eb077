"""Clients, their threads, and reading a thread's state."""
