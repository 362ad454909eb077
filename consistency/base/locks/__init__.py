"""One writer per thread. A Redis lock makes writers take turns, and a fence stops stale ones."""
