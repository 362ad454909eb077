"""Summarises a document and delivers the summary, once."""
