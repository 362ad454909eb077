"""Clients, threads and request keys: the models, and finding, locking and updating their rows."""
