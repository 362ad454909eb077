"""Who may come in: clients, their keys, users and groups."""
