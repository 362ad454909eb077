"""Pages for API clients and their keys, and for users and groups."""
