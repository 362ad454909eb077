"""Stored state that outlives the code that wrote it: drift protection and migrations."""
