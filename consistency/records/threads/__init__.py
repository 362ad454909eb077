"""Clients and their threads: the models, and creating, finding and locking a thread."""
