"""The archives of idle threads in the object store, and restoring a thread from its archive."""
