"""Tracks each approved action until its effects are done, and lists those left unfinished."""
