"""How the server is doing: the overview, locks and workers."""
