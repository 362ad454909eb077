"""Postgres and Redis connections, and the event loops that they belong to."""
